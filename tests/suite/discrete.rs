//! Simulated discrete cards: limited, unmappable memory, choosy imports, a transfer queue, and faults.

use std::fs;

use crate::support::{
    assert_mentions,
    simulated::{AMD, Bench, NO_IMPORT, NVIDIA},
};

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

/// Returns the share of the runs that succeeded.
fn sweep(fault: &str, counter: &str, message: &str) -> f64 {
    let (bench, flags) = (Bench::new(1), "-ts 1,1 -b 1");
    // The first run tries the kernels, and later ones find its verdict.
    bench.run(&[AMD, NVIDIA], flags);
    let clean = bench.run(&[AMD, NVIDIA], flags);
    let mut survived = 0;
    for (gpu, nth) in (0..2).flat_map(|gpu| (1..=clean.count(gpu, counter)).map(move |nth| (gpu, nth))) {
        let mut gpus = [AMD, NVIDIA].map(str::to_owned);
        gpus[gpu] = format!("{fault}={nth},{}", gpus[gpu]);
        let run = bench.run(&gpus.each_ref().map(String::as_str), flags);
        match run.output.status.code() {
            Some(0) => {
                assert_eq!(run.count(gpu, "losses"), 0, "{gpus:?}: the loss went unreported");
                survived += 1;
            }
            Some(1) => assert_mentions(run.stderr(), &[&format!("(Simulated gpu{gpu})"), message]),
            _ => panic!("{gpus:?}: {:?}", run.output),
        }
    }
    f64::from(survived) / (clean.count(0, counter) + clean.count(1, counter)) as f64
}

#[test]
fn any_allocation_can_fail() {
    assert!(sweep("fail_alloc", "allocations", "ran out of memory") > 0.0, "no load planned again");
}

#[test]
fn the_device_can_be_lost_at_any_submission() {
    // The simulated card puts a loss off while it is busy, so the very last may never come.
    assert!(sweep("lose_at", "submits", "was lost") < 0.25, "few devices were lost");
}

#[test]
fn a_loss_while_kernels_are_tried_is_reported_and_blamed_on_no_feature() {
    let bench = Bench::new(1);
    let first_contact = bench.run(&[AMD], "-b 1").count(0, "submits");
    assert!(first_contact > 4 * bench.run(&[AMD], "-b 1").count(0, "submits"));
    fs::remove_dir_all(bench.cache()).unwrap();
    let lost = bench.run(&[&format!("lose_at={},{AMD}", first_contact / 2)], "-b 1");
    assert_mentions(lost.stderr(), &["was lost"]);
    let next = bench.run(&[AMD], "-b 1 -v");
    assert!(next.output.status.success() && !next.stderr().contains("runs without"), "{}", next.stderr());
}

#[test]
fn an_integrated_gpu_fills_its_own_heap_and_imports_only_the_rest() {
    let (bench, integrated) = (Bench::new(11), format!("type=integrated,{AMD}"));
    let weights = 2_500_000;
    let roomy = bench.run(&[&integrated], "-b 10");
    assert!(roomy.output.status.success() && !roomy.stderr().contains("RAM"), "{}", roomy.stderr());
    assert!(roomy.count(0, "copied") > weights);

    let pinned = bench.run(&[&integrated], "-b 10 -ngl 1 --pin on");
    assert!(pinned.output.status.success() && !pinned.stderr().contains("CPU"), "{}", pinned.stderr());
    let unpinned = bench.run(&[&integrated], "-b 10 -ngl 1 --pin off");
    assert!(unpinned.output.status.success());
    assert_mentions(unpinned.stderr(), &["the CPU, and no GPU, computes with 1.5 MiB"]);
    assert!(pinned.count(0, "copied") < weights / 2);
}
