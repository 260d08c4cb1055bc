use std::thread;

use super::*;
use crate::{
    DType,
    backend::check::{Case, Data, Fixture, Layer, deviation, table},
    graph::Heads,
};

fn run(backend: &CpuBackend, case: &Case, data: &Data) -> Vec<f32> {
    Fixture::new(backend, case, data).unwrap().run_default().unwrap()
}

fn bits(numbers: Vec<f32>) -> Vec<u32> {
    numbers.into_iter().map(f32::to_bits).collect()
}

/// Large enough that every operation is shared among the threads.
fn layer(tokens: usize) -> Case {
    let layer = Layer { width: 512, hidden: 768, heads: Heads::new(8, 2, 128), ..Layer::typical(DType::Q4_K) };
    Case { position: 70, ..Case::new("layer", tokens, |g| layer.build(g)).unwrap() }
}

#[test]
fn every_instruction_set_matches_the_reference_in_every_case() {
    let backends = Vec::from_iter(Isa::available().map(|isa| CpuBackend::with(Workers::shared(), Some(isa))));
    let mut failures = Vec::new();
    for case in table(DType::ALL, false).unwrap().into_iter().chain([layer(70)]) {
        let data = Data::new(&case);
        let expected = run(&CpuBackend::reference(), &case, &data);
        // Inputs are rounded to bytes only for quantised weights.
        let tolerance = if case.graph.weights().iter().all(|weight| weight.dtype.is_float()) { 2e-5 } else { 3e-2 };
        for backend in &backends {
            let deviation = deviation(&run(backend, &case, &data), &expected);
            failures
                .extend((deviation > tolerance).then(|| format!("{} in {:?}: {deviation}", case.name, backend.isa)));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn results_depend_on_neither_threads_nor_shards() {
    let (alone, together) = (CpuBackend::with_threads(1), CpuBackend::with_threads(3));
    let others = table(DType::ALL, false).unwrap().into_iter().filter(|case| !case.name.starts_with("product"));
    for case in others.chain([1, 3, 70].map(layer)) {
        let data = Data::new(&case);
        let [whole, cut] = [usize::MAX, 13].map(|shard_rows| Case { shard_rows, ..case.clone() });
        assert!(bits(run(&alone, &whole, &data)) == bits(run(&together, &cut, &data)), "{}", case.name);
    }
}

#[test]
fn steps_that_run_at_once_leave_each_other_alone() {
    let backend = &CpuBackend::with_threads(2);
    thread::scope(|scope| {
        for case in [1, 1, 2, 5].map(layer) {
            scope.spawn(move || {
                let data = Data::new(&case);
                let expected = bits(run(&CpuBackend::with_threads(1), &case, &data));
                let fixture = Fixture::new(backend, &case, &data).unwrap();
                (0..10).for_each(|_| assert!(bits(fixture.run_default().unwrap()) == expected));
            });
        }
    });
}

#[test]
fn a_batch_that_would_leave_its_pools_is_refused() {
    let case = table(&[], true).unwrap().into_iter().find(|case| case.spans.len() > 1).unwrap();
    let (backend, data) = (CpuBackend::reference(), Data::new(&case));
    let mut program = Fixture::new(&backend, &case, &data).unwrap().compile().unwrap();
    let mut refusal = |spoil: fn(&mut Vec<Span>)| {
        let mut batch = data.batch.clone();
        spoil(&mut batch.spans);
        program.submit(&batch).unwrap_err().to_string()
    };
    assert!(refusal(|spans| spans[0].pages[1] = 9999).contains("outside the pool"));
    assert!(refusal(|spans| _ = spans[0].pages.pop()).contains("too few pages"));
    assert!(refusal(|spans| spans[0].slot = 9999).contains("slot 9999"));
    assert!(refusal(|spans| spans[0].slot = spans[1].slot).contains("twice"));
    assert!(refusal(|spans| spans[0].position = usize::MAX).contains("overruns"));
    assert!(refusal(|spans| spans[0].rows += 1).contains("takes spans"));
}
