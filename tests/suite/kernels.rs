//! The op table: every kernel variant against the CPU.

use vkinfer::{
    DType,
    backend::{
        Backend, Bindings, Shard, Step,
        vulkan::{Check, CheckOptions},
    },
    graph::{Builder, Heads},
    internal,
};

use crate::{
    command_line::vkinfer,
    support::{assert_mentions, devices::Gpus},
};

/// The cases whose names have `filter`. The table is run in parts, so that all cores have some of it.
fn check_part(filter: &str, dtypes: &[DType]) -> Vec<Check> {
    let gpus = Gpus::open(1);
    let mut checks = Vec::new();
    let mut options = CheckOptions::default();
    (options.quick, options.filter, options.dtypes) = (true, filter.into(), Some(dtypes.into()));
    gpus[0].check(&options, |check| checks.push(check)).unwrap();
    let failed = Vec::from_iter(checks.iter().filter(|check| !check.passed));
    assert!(failed.is_empty(), "{failed:#?}");
    checks
}

fn assert_ran(checks: &[Check], families: &[&str]) {
    for family in families {
        assert!(checks.iter().any(|check| check.variant.contains(family)), "no {family} kernel ran");
    }
}

#[test]
fn every_product_matches_the_cpu() {
    assert_ran(&check_part("product", DType::ALL), &["matvec", "tiled", "int8"]);
}

#[test]
fn every_embedding_matches_the_cpu() {
    assert_eq!(check_part("embed", DType::ALL).len(), DType::ALL.len());
}

/// Without formats, that leaves all cases but those of the two tests above, and a few products.
#[test]
fn every_other_kernel_matches_the_cpu() {
    let checks = check_part("", &[]);
    assert_ran(&checks, &["flash", "split", "shared region"]);
    assert_eq!(
        checks.iter().any(|check| check.variant.contains("cooperative flash")),
        !internal::gpu::features(&Gpus::open(1)[0]).contains("no matrices")
    );
}

/// The driver reads its vector width once in a process, so these need one of their own. A whole
/// layer has every kernel that works in subgroups.
fn check_with_subgroups_of(size: usize) {
    let mut command = vkinfer(&["check", "--validate", "--quick", "--filter", "layer, batch", "--device", "0"]);
    let output = command.env("LP_NATIVE_VECTOR_WIDTH", (32 * size).to_string()).assert().success();
    assert_mentions(
        String::from_utf8_lossy(&output.get_output().stdout),
        &[&format!("subgroups of {size},"), " passed, 0 failed"],
    );
}

#[test]
fn every_kernel_matches_the_cpu_in_subgroups_of_4() {
    check_with_subgroups_of(4);
}

#[test]
fn every_kernel_matches_the_cpu_in_subgroups_of_16() {
    check_with_subgroups_of(16);
}

#[test]
fn wrong_shapes_are_refused_when_the_graph_is_built() {
    let mistake = |build: fn(&mut Builder)| {
        let mut builder = Builder::new();
        build(&mut builder);
        builder.finish().unwrap_err()
    };
    assert_mentions(mistake(|_| {}), &["at least one"]);
    let wide_weight = |g: &mut Builder| {
        let (x, weight) = (g.input(32), g.weight(DType::Q8_0, 4, 64));
        g.matmul(x, weight);
    };
    assert_mentions(mistake(wide_weight), &["width 64, not 32"]);
    let uneven_groups = |g: &mut Builder| {
        let x = g.input(24);
        g.attention(x, x, x, Heads::new(3, 2, 8));
    };
    assert_mentions(mistake(uneven_groups), &["3 query heads cannot share 2"]);
}

#[test]
fn bindings_and_steps_that_would_overrun_are_refused() {
    let gpus = Gpus::open(2);
    let mut builder = Builder::new();
    let table = builder.weight(DType::F32, 10, 8);
    builder.embed(table);
    let graph = builder.finish().unwrap();
    let allocate = |bytes| gpus[0].allocate(bytes).unwrap();
    let compile = |output: usize, shard: Shard| {
        let mut bindings = Bindings::new(2, allocate(gpus[0].scratch_bytes(&graph, 2)), allocate(output));
        bindings.weights.insert(table.id, vec![shard]);
        gpus[0].compile(&graph, &bindings)
    };
    let refusal = |output, shard| compile(output, shard).err().unwrap();
    assert_mentions(refusal(63, Shard::new(0..10, allocate(320))), &["output is too small"]);
    assert_mentions(refusal(64, Shard::new(0..10, allocate(319))), &["wrong size"]);
    assert_mentions(refusal(64, Shard::new(0..5, allocate(160))), &["5 of its 10 rows"]);
    assert_mentions(refusal(64, Shard::new(0..10, gpus[1].allocate(320).unwrap())), &["does not belong to GPU 0"]);
    let mut program = compile(64, Shard::new(0..10, allocate(320))).unwrap();
    assert_mentions(program.submit(Step::new(0, &[1, 10])).unwrap_err(), &["token 10 is outside"]);
    assert_mentions(program.submit(Step::new(0, &[1])).unwrap_err(), &["takes 2 tokens"]);
}
