//! Simulated discrete cards: limited, unmappable memory, choosy imports, a transfer queue, and faults.

use std::fs;

use tempfile::TempDir;

use crate::support::{
    assert_mentions, assert_within,
    simulated::{AMD, NO_IMPORT, NVIDIA, Run},
    tiny::Tiny,
    tokens,
};

struct Bench {
    folder: TempDir,
    count: u32,
    expected: Vec<f32>,
}

impl Bench {
    fn new(count: u32) -> Self {
        let (folder, tiny) = (tempfile::tempdir().unwrap(), Tiny::usual());
        fs::write(folder.path().join("tiny.gguf"), tiny.gguf().bytes()).unwrap();
        Self { folder, count, expected: tiny.logits(&tokens(count)) }
    }

    /// Checks the logits, if the command succeeds.
    fn run(&self, gpus: &[&str], flags: &str) -> Run {
        let [model, out] = ["tiny.gguf", "out.npy"].map(|name| self.folder.path().join(name).display().to_string());
        let ids = Vec::from_iter(tokens(self.count).iter().map(u32::to_string)).join(",");
        let arguments =
            ["logits", "-m", &model, "--tokens", &ids, "--out", &out, "-c", "64"].into_iter().chain(flags.split(' '));
        let run = Run::new(gpus, &Vec::from_iter(arguments));
        if run.output.status.success() {
            // The kernels for real GPUs take prompts in 8 bits.
            assert_within(&bytemuck::pod_collect_to_vec(&fs::read(out).unwrap()[128..]), &self.expected, 3e-2);
        }
        run
    }
}

#[test]
fn three_unlike_cards_run_a_model_in_either_split() {
    let bench = Bench::new(11);
    for flags in ["--split-mode layer", "--split-mode tensor", "-ngl 0 --host-compute gpu"] {
        let run = bench.run(&[AMD, NVIDIA, NO_IMPORT], &format!("-ts 1,1,1 -b 10 {flags}"));
        assert!(run.output.status.success(), "{}", run.stderr());
        assert_eq!([0, 1, 2].map(|gpu| run.count(gpu, "imported_peak") > 0), [true, true, false]);
        assert!((0..3).all(|gpu| run.count(gpu, "dispatches") > 0));
    }
}

#[test]
fn refused_imports_and_small_heaps_are_worked_around() {
    let bench = Bench::new(1);
    // The first has no budget to report, and the second too little memory for the weights.
    for gpu in ["import=refuse,budget=0", "import=anon,import_align=65536,vram=8"] {
        let run = bench.run(&[gpu], "-b 1 --host-compute gpu --pin on");
        assert!(run.output.status.success() && run.count(0, "imports_refused") > 0, "{gpu}: {}", run.stderr());
    }
    let run = bench.run(&["import=any,vram=2"], "-b 1");
    assert_mentions(run.stderr(), &["does not fit", "Simulated gpu0"]);
    assert_eq!((run.output.status.code(), run.count(0, "vram_peak")), (Some(1), 0));
}

fn sweep(fault: &str, counter: &str, message: &str) -> usize {
    let (bench, flags) = (Bench::new(1), "-ts 1,1 -b 1");
    let clean = bench.run(&[AMD, NVIDIA], flags);
    let mut survived = 0;
    for (gpu, nth) in (0..2).flat_map(|gpu| (1..=clean.count(gpu, counter)).map(move |nth| (gpu, nth))) {
        let mut gpus = [AMD, NVIDIA].map(str::to_owned);
        gpus[gpu] = format!("{fault}={nth},{}", gpus[gpu]);
        let run = bench.run(&gpus.each_ref().map(String::as_str), flags);
        match run.output.status.code() {
            Some(0) => survived += 1,
            Some(1) => assert_mentions(run.stderr(), &[&format!("(Simulated gpu{gpu})"), message]),
            _ => panic!("{gpus:?}: {:?}", run.output),
        }
    }
    survived
}

#[test]
fn any_allocation_can_fail() {
    assert!(sweep("fail_alloc", "allocations", "ran out of memory") > 0, "no load planned again");
}

#[test]
fn the_device_can_be_lost_at_any_submission() {
    sweep("lose_at", "submits", "was lost");
}
