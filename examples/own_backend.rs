//! A backend from scratch: a slow interpreter for the operations of a Llama model. Placement, loading,
//! splitting, sampling and text come from vkinfer.
//!
//!     cargo run --release --example own_backend -- MODEL PROMPT
//!     cargo run --release --example own_backend -- check

use std::{collections::BTreeMap, sync::Arc};

use vkinfer::{
    Devices, Error, GenerateOptions, HostRegion, LoadOptions, Model, Result, Sampling,
    backend::{Backend, Bindings, Buffer, CacheType, Capabilities, Pending, Program, Step, Transfer, conformance},
    graph::{Activation, Graph, Op, Pairing, Value, Weight},
};

struct Interpreter(Capabilities);

impl Backend for Interpreter {
    fn capabilities(&self) -> &Capabilities {
        &self.0
    }

    fn supports_op(&self, op: &Op) -> bool {
        match op {
            Op::Input { .. } | Op::MatMul { .. } | Op::Add { .. } | Op::TopK { .. } => true,
            Op::Rope { pairing, .. } => matches!(pairing, Pairing::Adjacent | Pairing::Halves),
            Op::Embed { first, .. } => *first == 0,
            Op::RmsNorm { norm, .. } => !norm.plus_one,
            Op::Angles { divisors, .. } => divisors.is_none(),
            Op::Attention { heads, .. } => heads.window.is_none(),
            Op::Gated { activation, .. } => *activation == Activation::Silu,
            _ => false,
        }
    }

    fn supports_cache(&self, cache_type: CacheType) -> bool {
        cache_type == CacheType::F16
    }

    fn free_memory(&self) -> usize {
        16 << 30
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.allocate_host(bytes)
    }

    fn allocate_host(&self, bytes: usize) -> Result<Buffer> {
        self.import(&HostRegion::allocate(bytes, 1)?.slice(0, bytes)?)
    }

    fn import(&self, region: &HostRegion) -> Result<Buffer> {
        Ok(Buffer::on_host(Arc::new(()), region.clone()))
    }

    fn copy(&self, transfers: &[Transfer]) -> Result<Box<dyn Pending>> {
        for Transfer { from, to, .. } in transfers {
            to.host()?.write()?.copy_from_slice(&from.host()?.read()?);
        }
        Ok(Box::new(Finished))
    }

    fn scratch_bytes(&self, _: &Graph, _: usize) -> usize {
        0
    }

    fn compile(&self, graph: &Graph, bindings: &Bindings) -> Result<Box<dyn Program>> {
        Ok(Box::new(Script { graph: graph.clone(), bindings: bindings.clone() }))
    }
}

struct Finished;

impl Pending for Finished {
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }
}

struct Script {
    graph: Graph,
    bindings: Bindings,
}

impl Pending for Script {
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Program for Script {
    /// One token at a time, so that every value is a vector.
    fn submit(&mut self, step: Step<'_>) -> Result<()> {
        for row in 0..self.bindings.tokens {
            let mut values = BTreeMap::new();
            for value in self.graph.values() {
                values.insert(value, self.evaluate(value, &values, step, row)?);
            }
            for (value, output) in self.graph.outputs().iter().zip(&self.bindings.outputs) {
                let bytes: &[u8] = bytemuck::cast_slice(&values[value]);
                output.host()?.write()?[row * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
            }
        }
        Ok(())
    }
}

impl Script {
    fn evaluate(
        &self,
        value: Value,
        known: &BTreeMap<Value, Vec<f32>>,
        step: Step<'_>,
        row: usize,
    ) -> Result<Vec<f32>> {
        let (node, position) = (self.graph.node(value), step.position + row);
        let pairs = |a: &Value, b: &Value| known[a].iter().zip(&known[b]);
        Ok(match &node.op {
            &Op::Input { slot, .. } => bytemuck::pod_collect_to_vec(
                &self.bindings.inputs[slot].host()?.read()?[4 * row * node.width..][..4 * node.width],
            ),
            &Op::Embed { table, .. } => self.row(table, step.tokens[row] as usize)?,
            Op::MatMul { x, weight, .. } => {
                (0..weight.rows).map(|row| Ok(dot(&self.row(*weight, row)?, &known[x]))).collect::<Result<_>>()?
            }
            Op::RmsNorm { x, norm, .. } => {
                let gains = self.row(norm.gain, 0)?;
                let runs = known[x].chunks(gains.len()).flat_map(|run| {
                    let root = (dot(run, run) / run.len() as f32 + norm.epsilon).sqrt();
                    run.iter().zip(&gains).map(move |(x, gain)| x / root * gain)
                });
                runs.collect()
            }
            Op::Angles { frequencies, magnitude, .. } => {
                let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
                angles.flat_map(|angle| [magnitude * angle.cos(), magnitude * angle.sin()]).collect()
            }
            Op::Rope { x, angles, head_size, pairing, .. } => {
                let rotated = known[angles].len();
                let turns = known[x].chunks(*head_size).flat_map(|head| {
                    let turned = known[angles].chunks(2).enumerate().flat_map(move |(i, turn)| {
                        let [a, b] =
                            if *pairing == Pairing::Adjacent { [2 * i, 2 * i + 1] } else { [i, i + rotated / 2] };
                        [head[a] * turn[0] - head[b] * turn[1], head[a] * turn[1] + head[b] * turn[0]]
                    });
                    turned.chain(head[rotated..].iter().copied())
                });
                turns.collect()
            }
            Op::Attention { q, k, v, heads, cache, .. } => {
                let cache = &self.bindings.caches[cache];
                let (keys, values) =
                    (append(&cache.keys, position, &known[k])?, append(&cache.values, position, &known[v])?);
                let attended = known[q].chunks(heads.size).enumerate().flat_map(|(head, query)| {
                    let start = head * heads.keys / heads.queries * heads.size;
                    let scores = Vec::from_iter(keys.iter().map(|key| dot(query, &key[start..]) * heads.scale));
                    let peak = scores.iter().copied().fold(f32::MIN, f32::max);
                    let odds = Vec::from_iter(scores.iter().map(|score| (score - peak).exp()));
                    let mixed = |i| values.iter().zip(&odds).map(|(value, odds)| value[start + i] * odds).sum::<f32>();
                    Vec::from_iter((0..heads.size).map(|i| mixed(i) / odds.iter().sum::<f32>()))
                });
                attended.collect()
            }
            Op::Gated { gate, up, .. } => pairs(gate, up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect(),
            Op::Add { a, b, .. } => pairs(a, b).map(|(a, b)| a + b).collect(),
            Op::TopK { x, count, .. } => {
                let mut ranked = Vec::from_iter(known[x].iter().zip(0..).map(|(&logit, index)| [logit, index as f32]));
                ranked.sort_by(|a, b| b[0].total_cmp(&a[0]));
                ranked[..*count].concat()
            }
            other => return Err(Error::driver("interpreter", "running a step", format!("it lacks {other:?}"))),
        })
    }

    /// Zeros if the weight has no such row.
    fn row(&self, weight: Weight, row: usize) -> Result<Vec<f32>> {
        let mut numbers = vec![0.0; weight.columns];
        if let Some(shard) = self.bindings.weights[&weight.id].iter().find(|shard| shard.rows.contains(&row)) {
            let bytes = shard.buffer.host()?.read()?;
            weight.dtype.decode(&bytes[(row - shard.rows.start) * weight.row_bytes()..], &mut numbers);
        }
        Ok(numbers)
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Stores a row of a cache as halves, and returns all rows up to it.
fn append(cache: &Buffer, position: usize, fresh: &[f32]) -> Result<Vec<Vec<f32>>> {
    let mut bytes = cache.host()?.write()?;
    let halves: &mut [half::f16] = bytemuck::cast_slice_mut(&mut bytes[..2 * (position + 1) * fresh.len()]);
    halves[position * fresh.len()..].iter_mut().zip(fresh).for_each(|(half, &it)| *half = half::f16::from_f32(it));
    Ok(halves.chunks(fresh.len()).map(|row| row.iter().map(|half| half.to_f32()).collect()).collect())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let interpreter = Interpreter(Capabilities::new("interpreter"));
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [command] if command == "check" => check(&interpreter),
        [path, prompt] => Ok(generate(interpreter, path, prompt)?),
        _ => Err("usage: own_backend MODEL PROMPT, or own_backend check".into()),
    }
}

fn check(interpreter: &Interpreter) -> Result<(), Box<dyn std::error::Error>> {
    let mut options = conformance::CheckOptions::default();
    options.quick = true;
    let mut checks = Vec::new();
    conformance::check(interpreter, &options, |check| checks.push(check))?;
    if let Some(failed) = checks.iter().find(|check| !check.passed) {
        return Err(format!("{}: {}", failed.case, failed.detail).into());
    }
    println!("{} cases passed", checks.len());
    Ok(())
}

fn generate(interpreter: Interpreter, path: &str, prompt: &str) -> Result<()> {
    let mut options = LoadOptions::default();
    options.devices = Devices::Open(vec![Arc::new(interpreter)]);
    let model = Model::load(path, &options)?;

    let mut generate = GenerateOptions::default();
    (generate.max_tokens, generate.sampling) = (Some(8), Sampling::greedy());
    let prompt = model.tokenizer()?.encode_prompt(prompt)?;
    println!("{}", model.session()?.generate(&prompt, &generate)?.collect::<Result<String>>()?);
    Ok(())
}
