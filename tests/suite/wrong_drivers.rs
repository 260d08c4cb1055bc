//! Drivers whose compiler gets one kind of instruction wrong. The logits must be right all the same.

use std::fs;

use crate::support::{
    assert_mentions,
    simulated::{AMD, Bench, NVIDIA},
};

const PROMPT: &str = "-b 11";

fn falls_back(gpu: &str, feature: &str) {
    let bench = Bench::new(12);
    let first = bench.run(&[gpu], PROMPT);
    assert!(first.output.status.success(), "{}", first.stderr());
    let warnings = Vec::from_iter(first.stderr().lines().filter(|it| it.starts_with("warning")).map(str::to_owned));
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    assert_mentions(&warnings[0], &["Simulated gpu0", &format!("runs without {feature};")]);

    let second = bench.run(&[gpu], PROMPT);
    assert!(second.output.status.success() && !second.stderr().contains("warning"), "{}", second.stderr());
    assert!(second.count(0, "submits") < first.count(0, "submits") / 4, "the kernels were tried again");
}

#[test]
fn wrong_dot_products_are_done_without() {
    falls_back(&format!("wrong=dots,fast_dots=1,{AMD}"), "integer dot products");
}

#[test]
fn wrong_shuffles_are_done_without() {
    falls_back(&format!("wrong=shuffles,{AMD}"), "subgroup operations");
}

#[test]
fn wrong_matrix_units_are_done_without() {
    falls_back(&format!("wrong=matrices,coopmat=1,{NVIDIA}"), "matrix units");
}

#[test]
fn flushed_scales_are_decoded_by_hand() {
    falls_back(&format!("wrong=subnormals,denorm=1,{NVIDIA}"), "the conversion of subnormal scales");
}

#[test]
fn safe_kernels_use_none_of_those() {
    for fault in ["dots", "shuffles", "matrices", "subnormals"] {
        let gpu = format!("wrong={fault},coopmat=1,denorm=1,fast_dots=1,{NVIDIA}");
        let run = Bench::new(12).run(&[&gpu], &format!("{PROMPT} --kernels safe"));
        assert!(run.output.status.success() && !run.stderr().contains("warning"), "{fault}: {}", run.stderr());
    }
}

#[test]
fn a_driver_that_gets_everything_wrong_gives_an_error_and_no_logits() {
    let run = Bench::new(1).run(&[&format!("wrong=sums,{AMD}")], "-b 1");
    assert_eq!(run.output.status.code(), Some(1));
    assert_mentions(run.stderr(), &["Simulated gpu0", "even the plainest kernel", "vkinfer check"]);
}

#[test]
fn a_damaged_verdict_is_found_again() {
    let (bench, gpu) = (Bench::new(1), format!("wrong=shuffles,{AMD}"));
    bench.run(&[&gpu], "-b 1");
    let files = fs::read_dir(bench.cache()).unwrap().map(|entry| entry.unwrap().path());
    let [verdict] = &Vec::from_iter(files.filter(|it| it.extension().is_some_and(|it| it == "verdict")))[..] else {
        panic!("there is not one verdict");
    };
    fs::write(verdict, fs::read_to_string(verdict).unwrap().replace("Subgroups", "Matrices")).unwrap();
    let again = bench.run(&[&gpu], "-b 1");
    assert!(again.output.status.success());
    assert_mentions(again.stderr(), &["runs without subgroup operations"]);
}
