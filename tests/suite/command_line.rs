//! The program, as users call it.

use std::{fs, process::Output};

use assert_cmd::Command;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{assert_close, assert_mentions, tiny::Tiny};

/// Left alone, these two are chosen by timing, and the CPU rounds its inputs.
const REPEATABLE: &str = "--host-compute gpu --pin on";

pub fn vkinfer(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_vkinfer"));
    command.args(args).env("VKINFER_CACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/cache"));
    command
}

/// A folder with the usual tiny model in it, where commands run under validation.
pub struct Desk(pub TempDir);

pub struct Printed {
    pub out: String,
    pub err: String,
}

impl Desk {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("tiny.gguf"), Tiny::usual().gguf().bytes()).unwrap();
        Self(folder)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = vkinfer(&Vec::from_iter(line.split(' ')));
        self.prepare(&mut command);
        command
    }

    pub fn prepare<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.current_dir(&self.0).env("VKINFER_CACHE", self.0.path().join("cache")).envs([
            ("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation"),
            ("VK_LAYER_VALIDATE_SYNC", "1"),
            ("VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "1"),
        ])
    }

    #[track_caller]
    pub fn run(&self, line: &str, code: i32) -> Printed {
        finish(&mut self.command(line), code)
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json"), 0).out).unwrap()
    }
}

#[track_caller]
pub fn finish(command: &mut Command, code: i32) -> Printed {
    let Output { stdout, stderr, .. } = command.assert().code(code).get_output().clone();
    let printed = Printed { out: String::from_utf8(stdout).unwrap(), err: String::from_utf8(stderr).unwrap() };
    assert!(
        !printed.out.contains("Validation ") && !printed.err.contains("Validation "),
        "{}{}",
        printed.out,
        printed.err
    );
    printed
}

#[test]
fn the_flag_outranks_our_variable_which_outranks_ggmls() {
    let desk = Desk::new();
    let selected = |line, variables: &[(&str, &str)]| {
        let devices: Vec<Value> =
            serde_json::from_str(&finish(desk.command(line).envs(variables.to_vec()), 0).out).unwrap();
        assert!(
            devices.iter().all(|it| it["type"] == "software" && it["name"].is_string() && it["reason"].is_string())
        );
        Vec::from_iter(devices.iter().filter(|it| it["selected"] == true).map(|it| it["index"].as_u64().unwrap()))
    };
    let variables = [("GGML_VK_VISIBLE_DEVICES", "1"), ("VKINFER_VISIBLE_DEVICES", "2, 0")];
    assert_eq!(selected("devices --json", &[]), [0]);
    assert_eq!(selected("devices --json", &variables[..1]), [1]);
    assert_eq!(selected("devices --json", &variables), [0, 2]);
    assert_eq!(selected("devices --json --device 2", &variables), [2]);
    let refusal = finish(desk.command("devices").env("GGML_VK_VISIBLE_DEVICES", "7"), 1);
    assert_mentions(refusal.err, &["GGML_VK_VISIBLE_DEVICES", "\"7\"", "2: llvmpipe"]);
}

#[test]
fn without_a_gpu_it_warns_and_uses_the_cpu_unless_vulkan_was_asked_for() {
    let (desk, line) = (Desk::new(), "run -m tiny.gguf -p hello -n 4 --temp 0");
    let on_cpu = desk.run(&format!("{line} --backend cpu"), 0);
    for (variable, value) in [("VK_DRIVER_FILES", "none.json"), ("VKINFER_VISIBLE_DEVICES", "")] {
        let fallen_back = finish(desk.command(line).env(variable, value), 0);
        assert_mentions(fallen_back.err, &["warning: no Vulkan GPU", "Using the CPU"]);
        assert_eq!(fallen_back.out, on_cpu.out);
        let refused = finish(desk.command(&format!("{line} --backend vulkan")).env(variable, value), 1);
        assert!(refused.out.is_empty() && refused.err.starts_with("error: no Vulkan GPU"));
    }
}

#[test]
fn run_prints_text_alone_and_takes_the_model_from_a_pipe() {
    let (desk, flags) = (Desk::new(), "-p hello -n 12 --raw --seed 3 -c 64 -dev 0,1 -ts 1,1 -ngl 2");
    let flags = format!("{flags} {REPEATABLE}");
    let by_path = desk.run(&format!("run -m tiny.gguf {flags} --trace trace.json"), 0);
    let piped = finish(desk.command(&format!("run -m - {flags}")).write_stdin(Tiny::usual().gguf().bytes()), 0);
    assert!(by_path.out.len() > 1 && by_path.out == piped.out);
    assert_mentions(by_path.err, &["software Vulkan device", "reply: 12 tokens", "tokens/s"]);
    let trace: Vec<Value> = serde_json::from_slice(&fs::read(desk.0.path().join("trace.json")).unwrap()).unwrap();
    assert!(["read header", "upload", "step"].iter().all(|name| trace.iter().any(|event| event["name"] == *name)));
}

#[test]
fn logits_writes_a_numpy_array() {
    let desk = Desk::new();
    desk.run("logits -m tiny.gguf --tokens 5,6,7 --out out.npy -b 1 -c 64 --device 0,1,2 --tensor-split 1,1,1", 0);
    let file = fs::read(desk.0.path().join("out.npy")).unwrap();
    assert_eq!(&file[..10], b"\x93NUMPY\x01\x00\x76\x00");
    assert_eq!(
        str::from_utf8(&file[10..128]).unwrap().trim_end(),
        "{'descr': '<f4', 'fortran_order': False, 'shape': (3, 301)}"
    );
    assert_close(&bytemuck::pod_collect_to_vec(&file[128..]), &Tiny::usual().logits(&[5, 6, 7]));
}

#[test]
fn errors_exit_with_1_and_wrong_usage_with_2() {
    let desk = Desk::new();
    for (line, code, expected) in [
        ("run -m absent.gguf -p hi", 1, "absent.gguf"),
        ("run -m tiny.gguf -p hello -c 2 --backend cpu", 1, "--ctx-size"),
        ("logits -m tiny.gguf --tokens 999 --out out.npy --backend cpu", 1, "token 999"),
        ("logits -m tiny.gguf --tokens 1 --out tiny.gguf", 1, "would overwrite a model"),
        ("bench -m tiny.gguf -r 18446744073709551615", 1, "lower -p, -n, -d or -r"),
        ("plan -m tiny.gguf --vram-budget 1M", 1, "--vram-budget"),
        ("run -m tiny.gguf", 2, "--prompt"),
        ("run -m tiny.gguf -p hi --top-p 2", 2, "--top-p"),
        ("plan -m tiny.gguf --tensor-split 1,x", 2, "--tensor-split"),
        ("plan -m tiny.gguf --host-budget lots", 2, "--host-budget"),
        ("plan -m tiny.gguf -b 0", 2, "--batch-size"),
    ] {
        let printed = desk.run(line, code);
        assert!(printed.out.is_empty(), "{line}");
        assert_mentions(printed.err, &[expected]);
    }
}

#[test]
fn plan_shows_the_layers_and_the_rung_of_each_device() {
    let desk = Desk::new();
    let plan = desk.json("plan -m tiny.gguf --device 0,1 --tensor-split 1,2 --no-mmap");
    assert_eq!(plan["devices"][1]["layers"], serde_json::json!({"start": 1, "end": 3}));
    assert_eq!((&plan["devices"][1]["rung"], &plan["mode"]), (&"shared".into(), &"stream".into()));
    assert_mentions(desk.run("plan -m tiny.gguf", 0).out, &["llama, 3 layers", "0-2", "in-place"]);
}

#[test]
fn bench_gives_rates_ceilings_and_at_most_seven_dispatches_a_layer() {
    let report = Desk::new().json("bench -m tiny.gguf -p 10 -n 1 -d 10 -r 1 -c 64 --profile");
    let device = &report["devices"][0];
    for rate in [&report["prefill_tps"], &report["decode_tps"], &report["decode_gbps"], &device["ceilings"]["flops"]] {
        assert!(rate.as_f64().unwrap() > 0.0);
    }
    let of_layers = |it: &&Value| {
        !["copy", "embed", "angles", "top_1", "301x256"]
            .iter()
            .any(|other| it["kernel"].as_str().unwrap().contains(other))
    };
    let calls: u64 = device["decode_profile"]
        .as_array()
        .unwrap()
        .iter()
        .filter(of_layers)
        .map(|it| it["calls"].as_u64().unwrap())
        .sum();
    assert!((3 * 5..=3 * 7).contains(&calls), "{calls}");
}

#[test]
fn bench_load_measures_one_case_or_all_of_them() {
    let desk = Desk::new();
    let one = desk.json("bench-load -m tiny.gguf -r 1 -c 64 --load-mode stream --device 0,1 --tensor-split 1,1");
    assert_eq!((one.as_array().unwrap().len(), &one[0]["mode"], &one[0]["devices"]), (1, &"stream".into(), &2.into()));
    assert!(one[0]["load_s"].as_f64().unwrap() < one[0]["first_token_s"].as_f64().unwrap());
    let all = desk.json("bench-load -m tiny.gguf -r 1 -c 64 --device 0,1 --vram-budget 1G,2G");
    // Modes, ways of staging, and numbers of devices.
    assert_eq!(all.as_array().unwrap().iter().filter(|row| row["cache"] == "warm").count(), 4 * 2 * 2);
    let on_cpu = desk.json("bench-load -m tiny.gguf -r 1 -c 64 --backend cpu --no-shared-host");
    assert_eq!(on_cpu.as_array().unwrap().iter().filter(|row| row["cache"] == "warm").count(), 4);
}

#[cfg(unix)]
#[test]
fn loading_needs_no_locked_memory() {
    let desk = Desk::new();
    let logits = |limit: &str| {
        let script = format!(
            "{limit} \"$0\" logits -m tiny.gguf --tokens 5 --out out.npy -c 64 -dev 0,1 -ts 1,1 -ngl 1 {REPEATABLE}"
        );
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &script, env!("CARGO_BIN_EXE_vkinfer")])
            .current_dir(&desk.0)
            .env("VKINFER_CACHE", desk.0.path());
        finish(&mut shell, 0);
        fs::read(desk.0.path().join("out.npy")).unwrap()
    };
    assert_eq!(logits("ulimit -l 64 &&"), logits(""));
}

#[test]
fn the_profile_of_several_sequences_covers_every_timed_run() {
    let desk = Desk::new();
    let calls = |runs: u32| {
        let report = desk.json(&format!("bench -m tiny.gguf -p 0 -n 2 -r {runs} -c 128 --parallel 2 --profile"));
        let profile = report["devices"][0]["decode_profile"].as_array().unwrap().clone();
        profile.iter().map(|kernel| kernel["calls"].as_u64().unwrap()).sum::<u64>()
    };
    let once = calls(1);
    assert!(once > 0);
    assert_eq!(calls(3), 3 * once);
}
