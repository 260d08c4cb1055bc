//! A backend from scratch: a slow interpreter for the operations of a Llama model. Placement, loading,
//! splitting, sampling and text come from vkinfer.
//!
//!     cargo run --release --example own_backend -- MODEL PROMPT

use std::{collections::BTreeMap, sync::Arc};

use vkinfer::{
    Devices, Error, GenerateOptions, HostRegion, LoadOptions, Model, Result, Sampling,
    backend::{Backend, Bindings, Buffer, Capabilities, Pending, Program, Step, Transfer},
    graph::{Activation, Graph, Op, Pairing, Value, Weight},
};

struct Interpreter(Capabilities);

impl Backend for Interpreter {
    fn capabilities(&self) -> &Capabilities {
        &self.0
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
            &Op::Embed { table, first: 0, .. } => self.row(table, step.tokens[row] as usize)?,
            Op::MatMul { x, weight, .. } => {
                (0..weight.rows).map(|row| Ok(dot(&self.row(*weight, row)?, &known[x]))).collect::<Result<_>>()?
            }
            Op::RmsNorm { x, norm, .. } if !norm.plus_one && norm.gain.columns == node.width => {
                let root = (dot(&known[x], &known[x]) / node.width as f32 + norm.epsilon).sqrt();
                known[x].iter().zip(self.row(norm.gain, 0)?).map(|(x, gain)| x / root * gain).collect()
            }
            Op::Angles { frequencies, divisors: None, magnitude, .. } => {
                let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
                angles.flat_map(|angle| [magnitude * angle.cos(), magnitude * angle.sin()]).collect()
            }
            Op::Rope { x, angles, head_size, pairing, .. } if known[angles].len() == *head_size => {
                let turns = known[x].chunks(*head_size).flat_map(|head| {
                    known[angles].chunks(2).enumerate().flat_map(move |(i, turn)| {
                        let [a, b] =
                            if *pairing == Pairing::Adjacent { [2 * i, 2 * i + 1] } else { [i, i + head_size / 2] };
                        [head[a] * turn[0] - head[b] * turn[1], head[a] * turn[1] + head[b] * turn[0]]
                    })
                });
                turns.collect()
            }
            Op::Attention { q, k, v, heads, cache, .. } if heads.window.is_none() => {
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
            Op::Gated { gate, up, activation: Activation::Silu, .. } => {
                pairs(gate, up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
            }
            Op::Add { a, b, .. } => pairs(a, b).map(|(a, b)| a + b).collect(),
            Op::TopK { x, count, .. } => {
                let mut ranked = Vec::from_iter(known[x].iter().zip(0..).map(|(&logit, index)| [logit, index as f32]));
                ranked.sort_by(|a, b| b[0].total_cmp(&a[0]));
                ranked[..*count].concat()
            }
            other => return Err(Error::driver("interpreter", "running a step", format!("it lacks {other:?}"))),
        })
    }

    /// The capabilities set no limits, so each weight is one shard.
    fn row(&self, weight: Weight, row: usize) -> Result<Vec<f32>> {
        let (bytes, mut numbers) =
            (self.bindings.weights[&weight.id][0].buffer.host()?.read()?, vec![0.0; weight.columns]);
        weight.dtype.decode(&bytes[row * weight.row_bytes()..], &mut numbers);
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
    let [_, path, prompt] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: own_backend MODEL PROMPT".into());
    };
    let mut options = LoadOptions::default();
    options.devices = Devices::Open(vec![Arc::new(Interpreter(Capabilities::new("interpreter")))]);
    let model = Model::load(path, &options)?;

    let mut generate = GenerateOptions::default();
    (generate.max_tokens, generate.sampling) = (Some(8), Sampling::greedy());
    let prompt = model.tokenizer()?.encode_prompt(prompt)?;
    println!("{}", model.session()?.generate(&prompt, &generate)?.collect::<Result<String>>()?);
    Ok(())
}
