//! Times the candidates for each of a model's shapes, and keeps the fastest that is right.

use std::{path::Path, time::Instant};

use super::{
    VulkanBackend,
    hardware::Class,
    self_check::tolerance,
    variants::{MAX_VECTOR_TOKENS, Problem, Variant},
};
use crate::{
    DType, Error, Result,
    backend::{
        Backend, BatchProgram, CacheType,
        check::{Case, Data, Fixture, Layer, deviation},
        cpu::CpuBackend,
    },
    graph::{Builder, Graph, Heads},
    threads,
    units::MIB,
};

/// One batch size from each class that has its own winner.
const BATCHES: [usize; 7] = [1, 2, 4, 8, 32, 128, 512];
/// Positions before the step whose attention is timed.
const DEPTH: usize = 1024;
/// A rival must beat the default by this much, so that noise changes nothing.
const MARGIN: f64 = 0.97;
/// A product's rows and tokens repeat with these periods, so that the CPU checks it in no time.
const DISTINCT: (usize, usize) = (251, 7);

/// The candidates for one shape, as timed on this device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trial {
    /// The operation, its sizes and its batch.
    pub problem: String,
    /// Bytes of weights or cache that one run reads.
    pub bytes: usize,
    /// Multiplications and additions in one run.
    pub flops: usize,
    /// The default comes first.
    pub candidates: Vec<Timing>,
    /// The index of the one to use.
    pub winner: usize,
}

/// One candidate of a [`Trial`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// The kernel and its sizes.
    pub variant: String,
    /// The time of one run. `None` if it failed, or its result was wrong.
    pub seconds: Option<f64>,
}

impl VulkanBackend {
    /// Times the kernel variants for every shape in a model's layers and its head, and stores the winners.
    pub(crate) fn tune_graphs(
        &self,
        body: &Graph,
        head: &Graph,
        cache_type: CacheType,
        mut report: impl FnMut(Trial),
    ) -> Result<()> {
        cache_type.check(body)?;
        let programs = BATCHES.map(|tokens| (body, tokens)).into_iter().chain([(head, 1)]);
        for problem in self.problems(programs, cache_type)? {
            let (trial, winner) = self.trial(problem)?;
            self.tuning.record(problem, winner)?;
            report(trial);
        }
        Ok(())
    }

    /// Times the kernel variants for a layer of an 8B model, in each format at its batch, and stores nothing.
    pub(crate) fn time_kernels(&self, layers: &[(DType, usize)], mut report: impl FnMut(Trial)) -> Result<()> {
        let mut graphs = Vec::new();
        for &(dtype, tokens) in layers {
            let mut builder = Builder::new();
            Layer::typical(dtype).build(&mut builder);
            graphs.push((builder.finish()?, tokens.clamp(1, 512)));
        }
        for problem in self.problems(graphs.iter().map(|(graph, tokens)| (graph, *tokens)), CacheType::F16)? {
            report(self.trial(problem)?.0);
        }
        Ok(())
    }

    /// Where [`tune`](Self::tune) stores its winners.
    pub(crate) fn tuning_file(&self) -> Option<&Path> {
        self.tuning.path()
    }

    fn problems<'a>(
        &self,
        programs: impl IntoIterator<Item = (&'a Graph, usize)>,
        cache_type: CacheType,
    ) -> Result<Vec<Problem>> {
        let mut problems = Vec::new();
        for (graph, tokens) in programs {
            self.survey(graph, tokens, cache_type, &mut |problem| {
                problems.extend(Some(problem).filter(|problem| !problems.contains(problem)));
                self.choose(problem)
            })?;
        }
        Ok(problems)
    }

    pub(super) fn trial(&self, problem: Problem) -> Result<(Trial, Variant)> {
        let _span = tracing::info_span!("tune", %problem).entered();
        let Workload { case, data, expected, repeats, bytes, flops } = self.workload(problem)?;
        let fixture = Fixture::new(self, &case, &data)?;
        let hardware = self.trust.hardware();
        let candidates = hardware.candidates(problem);
        // Compiling takes longer than the race, and so is shared among the cores.
        let compiled =
            threads::share_out(&candidates, |&variant| self.compile_with(&fixture, hardware, &mut |_| variant));
        let mut programs = Vec::new();
        for (variant, program) in candidates.iter().zip(compiled) {
            let checked = program.and_then(|mut program| {
                let right = deviation(&fixture.run(&mut *program)?, &expected) <= tolerance(&case, [variant]);
                Ok(right.then_some(program))
            });
            programs.push(match checked {
                Err(error @ Error::DeviceLost { .. }) => return Err(error),
                other => other.ok().flatten(),
            });
        }
        let seconds = race(&mut programs, &fixture)?;
        let handicapped = |index: usize| Some((index, seconds[index]? * if index == 0 { MARGIN } else { 1.0 }));
        let winner = (0..candidates.len()).filter_map(handicapped).min_by(|a, b| a.1.total_cmp(&b.1));
        let (winner, _) = winner.ok_or_else(|| {
            let reason = "no kernel gave the right result (the self-check shows more)";
            Error::driver(&self.device.name, format!("tuning {problem}"), reason)
        })?;
        let timing = |(variant, seconds): (&Variant, Option<f64>)| Timing {
            variant: variant.to_string(),
            seconds: seconds.map(|seconds| seconds / repeats as f64),
        };
        let timings = candidates.iter().zip(seconds).map(timing).collect();
        Ok((Trial { problem: problem.to_string(), bytes, flops, candidates: timings, winner }, candidates[winner]))
    }

    fn workload(&self, problem: Problem) -> Result<Workload> {
        match problem {
            Problem::Product { dtype, rows, columns, tokens } => {
                // In decoding no weight is in the device's cache, so neither must these be.
                let beyond_cache =
                    if self.device.physical.hardware.class == Class::Software { 32 * MIB } else { 192 * MIB };
                let wanted = beyond_cache.min(self.free_memory() / 2) / dtype.bytes(rows * columns);
                Workload::product(
                    dtype,
                    rows,
                    columns,
                    tokens,
                    if tokens <= MAX_VECTOR_TOKENS { wanted.clamp(1, 64) } else { 1 },
                )
            }
            Problem::Attention { heads, latent, cache_type, tokens } => {
                let heads = Heads { window: None, ..heads };
                let repeats = if tokens <= MAX_VECTOR_TOKENS { 8 } else { 1 };
                let case = match latent {
                    Some(size) => Case::latent_attention(heads, size, cache_type, tokens, DEPTH, repeats)?,
                    None => Case::attention(heads, cache_type, tokens, DEPTH, repeats)?,
                };
                let buffers = if latent.is_some() { 1 } else { 2 };
                let bytes = buffers * (DEPTH + tokens) * cache_type.row_bytes(heads.cache_width());
                let flops = 4 * tokens * heads.queries * heads.size * (DEPTH + tokens / 2);
                Workload::of_case(case, repeats, bytes, flops)
            }
            Problem::Recurrence { shape, is_mamba, tokens } => {
                let repeats = if tokens <= MAX_VECTOR_TOKENS { 8 } else { 1 };
                let case = Case::recurrence(shape, is_mamba, tokens, DEPTH, repeats)?;
                let floats = shape.heads * shape.floats_a_head();
                Workload::of_case(case, repeats, 8 * floats, 7 * tokens * floats)
            }
        }
    }
}

/// A problem, `repeats` times over, with the right answer.
struct Workload {
    case: Case,
    data: Data,
    expected: Vec<f32>,
    repeats: usize,
    bytes: usize,
    flops: usize,
}

impl Workload {
    fn of_case(case: Case, repeats: usize, bytes: usize, flops: usize) -> Result<Self> {
        let data = Data::new(&case);
        let expected = Fixture::new(&CpuBackend::reference(), &case, &data)?.run_default()?;
        Ok(Self { case, data, expected, repeats, bytes, flops })
    }

    fn product(dtype: DType, rows: usize, columns: usize, tokens: usize, repeats: usize) -> Result<Self> {
        let sum_of_products = |rows, tokens, repeats: usize| {
            Case::new("products", tokens, |g| {
                let x = g.input(columns);
                let weights = Vec::from_iter((0..repeats).map(|_| g.weight(dtype, rows, columns)));
                let first = g.matmul(x, weights[0]);
                weights[1..].iter().fold(first, |sum, &weight| {
                    let product = g.matmul(x, weight);
                    g.add(sum, product)
                })
            })
        };
        let small = sum_of_products(DISTINCT.0, DISTINCT.1, 1)?;
        let mut data = Data::new(&small);
        let answers = Fixture::new(&CpuBackend::reference(), &small, &data)?.run_default()?;
        let answer = |at: usize| answers[at / rows % DISTINCT.1 * DISTINCT.0 + at % rows % DISTINCT.0] * repeats as f32;

        let bytes = dtype.bytes(rows * columns);
        let mut matrix = data.weights[&0].repeat(rows.div_ceil(DISTINCT.0));
        matrix.truncate(bytes);
        data.weights = (0..repeats).map(|id| (id, matrix.clone())).collect();
        data.input = data.input.iter().cycle().take(tokens * columns).copied().collect();
        let (case, expected) = (sum_of_products(rows, tokens, repeats)?, (0..tokens * rows).map(answer).collect());
        Ok(Self { case, data, expected, repeats, bytes, flops: 2 * rows * columns * tokens })
    }
}

/// Each program's best time. They take turns, so that a clock that is still rising favours none, and
/// those that are far behind drop out.
fn race(programs: &mut [Option<Box<dyn BatchProgram>>], fixture: &Fixture<'_>) -> Result<Vec<Option<f64>>> {
    let mut best = vec![f64::INFINITY; programs.len()];
    let started = Instant::now();
    for round in 0..50 {
        if round >= 3 && started.elapsed().as_secs_f64() > 0.25 {
            break;
        }
        let leader = best.iter().copied().fold(f64::INFINITY, f64::min);
        for (program, best) in programs.iter_mut().zip(&mut best) {
            let Some(program) = program.as_mut().filter(|_| *best <= 2.0 * leader) else { continue };
            let start = Instant::now();
            program.submit(&fixture.data.batch)?;
            program.wait()?;
            *best = best.min(start.elapsed().as_secs_f64());
        }
    }
    Ok(best.into_iter().map(|seconds| seconds.is_finite().then_some(seconds)).collect())
}
