//! `vkinfer report`, on sound cards and on broken ones.

use serde_json::Value;

use crate::{
    command_line::{Desk, finish},
    support::{
        assert_mentions,
        simulated::{AMD, NO_IMPORT, NVIDIA, Run},
    },
};

fn run(gpus: &[&str], line: &str) -> Run {
    let run = Run::new(gpus, &Vec::from_iter(line.split(' ')), tempfile::tempdir().unwrap().path());
    assert!(run.output.status.success(), "{}", run.stderr());
    run
}

/// One part on its own, so that how busy the machine is cannot cut it short. Gives the values of each key.
fn part(gpus: &[&str], name: &str) -> impl Fn(&str) -> Vec<Value> + use<> {
    let stdout = run(gpus, &format!("report --part {name} --seconds 1")).output.stdout;
    let lines: Vec<Value> = serde_json::Deserializer::from_slice(&stdout).into_iter().map(Result::unwrap).collect();
    move |key| {
        let values = lines.iter().filter_map(|line| line.get(key));
        values.flat_map(|value| value.as_array().cloned().unwrap_or(vec![value.clone()])).collect()
    }
}

fn is_positive(value: &Value) -> bool {
    value.as_f64().is_some_and(|number| number > 0.0)
}

#[test]
fn imports_are_timed_where_they_work() {
    for (gpu, works) in [(AMD, true), (NO_IMPORT, false)] {
        let found = part(&[&format!("host=1024,{gpu}")], "imports");
        assert_eq!(found("memories")[2]["outcome"] == "works", works);
        let timed = Vec::from_iter(found("submissions").iter().map(|row| is_positive(&row["microseconds"])));
        assert_eq!(timed, [true, works, works, true]);
    }
}

#[test]
fn each_kind_of_arithmetic_has_a_ceiling() {
    let rows = part(&[&format!("coopmat=1,vram=64,{NVIDIA}")], "ceilings")("arithmetic");
    let kinds = Vec::from_iter(rows.iter().filter(|row| is_positive(&row["gflops"])).map(|row| &row["kind"]));
    assert_eq!(kinds, ["f32", "int8 dots", "f16 matrices, f32 sums", "f16 matrices, f16 sums", "int8 matrices"]);
}

#[test]
fn two_cards_exchange_activations_with_or_without_shared_memory() {
    for (second, shared) in [(NVIDIA, true), (NO_IMPORT, false)] {
        let found = part(&[AMD, second], "exchange");
        assert!(is_positive(&found("round_trip_microseconds")[0]));
        assert_eq!(found("shared_memory"), [shared]);
    }
}

#[test]
fn models_shrink_to_the_time_that_there_is() {
    let gpu = "vram=96";
    assert_eq!(part(&[gpu], "load")("loads").iter().filter(|row| is_positive(&row["gbps"])).count(), 2);
    let dense = part(&[gpu], "dense");
    assert!(
        dense("model") == ["small:4"] && is_positive(&dense("prefill_tps")[0]) && is_positive(&dense("decode_tps")[0])
    );
    let runs = part(&[gpu], "mixture")("runs");
    assert_eq!(Vec::from_iter(runs.iter().map(|row| &row["misses_on"])), ["cpu", "gpu"]);
    assert!(runs.iter().all(|row| is_positive(&row["decode_tps"]) && is_positive(&row["pinned_bytes"])));
}

#[test]
fn a_driver_that_crashes_or_hangs_costs_only_the_parts_that_meet_it() {
    let gpus = ["compiler=crashes,vram=64,host=1024", "compiler=hangs,vram=64,host=1024"];
    let report: Value = serde_json::from_slice(&run(&gpus, "report --seconds 40 --json").output.stdout).unwrap();
    let parts = report["parts"].as_array().unwrap();
    let named = |name: &str| Vec::from_iter(parts.iter().filter(|it| it["part"] == name));
    assert_eq!(named("devices")[0]["results"]["devices"].as_array().unwrap().len(), 2);
    for properties in named("properties") {
        assert_eq!(properties["status"], "complete");
        assert_eq!(properties["results"]["heaps"][0]["size_bytes"], 64 << 20);
        assert_eq!(properties["results"]["queues"][1]["used_for"], "copies");
    }
    let [crashed, hung] = named("ceilings")[..] else { panic!("{report}") };
    assert_eq!([&crashed["status"], &hung["status"]], ["failed", "cut-short"]);
    assert_mentions(&crashed["messages"], &["SIGABRT"]);
    assert!(is_positive(&crashed["results"]["upload_gbps"]), "what came before the crash is kept");
    assert_eq!(parts.len(), 2 + 2 * 8);
}

#[test]
fn the_text_names_every_part_and_no_device_is_an_error() {
    let desk = Desk::new();
    let text = desk.run("report --seconds 20", 0).out;
    assert_mentions(
        text,
        &["llvmpipe", "== properties, device 0 (", "largest binding: 128.0 MiB", "== kernels, device 0"],
    );
    let without = finish(desk.command("report").env("VK_DRIVER_FILES", "none.json"), 1);
    assert_mentions(without.out, &["== devices: FAILED", "no Vulkan GPU"]);
    assert_mentions(without.err, &["no Vulkan device to report on"]);
}
