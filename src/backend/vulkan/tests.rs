//! Tests that must reach below the backend's interface.

use super::{
    hardware::{Class, Hardware},
    kernel::{Dispatch, Kernel, parameters},
    schedule::schedule,
    *,
};
use crate::{
    DType,
    backend::{
        CacheType,
        check::{self, Layer},
    },
    graph::Builder,
};

fn open_validated(cache_folder: Option<PathBuf>) -> (VulkanBackend, Validation) {
    let validation = Validation::default();
    let options = VulkanOptions {
        devices: Some("0".into()),
        validation: Some(validation.clone()),
        cache_folder,
        ..Default::default()
    };
    let gpu = open(&options).expect("run the tests with ./dev test").remove(0);
    (Arc::into_inner(gpu).unwrap(), validation)
}

#[track_caller]
fn assert_silent(validation: &Validation) {
    assert_eq!(validation.take_messages(), [""; 0]);
}

#[test]
fn validation_reports_a_planted_hazard() {
    let (gpu, validation) = open_validated(None);
    let [a, b, c] = [(); 3].map(|()| gpu.allocate(256).unwrap());
    let double = |from: &Buffer, to: &Buffer| {
        Command::Dispatch(Dispatch::new(
            Kernel::new("pointwise", 64),
            1,
            parameters![64u32, 1f32],
            vec![from.clone()],
            vec![to.clone()],
        ))
    };
    let commands = vec![double(&a, &b), double(&b, &c)];
    let run = |segments: &[_]| {
        let mut recording =
            Recording::from_segments(super::program::Studio::new(&gpu, &commands), commands.clone(), segments).unwrap();
        recording.submit().and_then(|()| recording.wait()).unwrap();
    };
    let mut segments = schedule(&commands, 1.0);
    run(&segments);
    assert_silent(&validation);
    segments[0].slots[1].after_barrier = false;
    run(&segments);
    let messages = validation.take_messages();
    assert!(messages.iter().any(|message| message.contains("READ-AFTER-WRITE")), "{messages:?}");
}

#[test]
fn cuts_go_once_the_device_proves_fast_unless_the_weights_cross_the_bus() {
    let (gpu, validation) = open_validated(None);
    let [from, to, in_vram] = [(); 3].map(|()| gpu.allocate(1024).unwrap());
    let record = |matrix: Buffer| {
        let copy = Dispatch::new(
            Kernel::new("pointwise", 64),
            4,
            parameters![256u32, 1f32],
            vec![from.clone()],
            vec![to.clone()],
        );
        Recording::new(&gpu, vec![Command::Dispatch(Dispatch { cost: 1.6e11, matrices: vec![matrix], ..copy })])
            .unwrap()
    };
    let mut recordings = [record(in_vram), record(gpu.allocate_host(1024).unwrap())];
    assert_eq!(recordings.each_ref().map(Recording::segments), [4, 4]);
    gpu.pace.observe(1e12, std::time::Duration::from_millis(1));
    recordings.iter_mut().for_each(|it| it.submit().and_then(|()| it.wait()).unwrap());
    assert_eq!(recordings.each_ref().map(Recording::segments), [1, 4]);
    assert_silent(&validation);
}

#[test]
fn kernels_are_right_without_subgroups_and_with_every_dispatch_cut() {
    let validation = Validation::default();
    let options = VulkanOptions { validation: Some(validation.clone()), cache_folder: None, ..Default::default() };
    let mut physical = discover(&options).unwrap().0.remove(0);
    let smallest =
        Hardware { subgroup: None, max_workgroup: 128, shared_bytes: 16384, matrices: None, ..physical.hardware };
    physical.hardware = Hardware { class: Class::Other, ..smallest };
    let mut gpu = VulkanBackend::open(physical, &options).unwrap();
    let mut count = 0;
    for filter in ["mixed formats", "byte cache", "norm ", "RowNorms", "4/1x128"] {
        gpu.pace = Arc::new(Pace::crawling());
        gpu.check(&CheckOptions { filter: filter.into(), ..Default::default() }, |check| {
            count += usize::from(check.passed || panic!("{check:?}"))
        })
        .unwrap();
    }
    assert_eq!(count, 12);
    drop(gpu);
    assert_silent(&validation);
}

#[test]
fn a_tuned_winner_is_used_by_the_next_run_unless_the_file_is_damaged() {
    let folder = tempfile::tempdir().unwrap();
    let reopen = || open_validated(Some(folder.path().into()));
    let problem = |tokens| Problem::Product { dtype: DType::Q8_0, rows: 64, columns: 256, tokens };
    let (gpu, validation) = reopen();
    let candidates = gpu.device.physical.hardware.candidates(problem(4));
    let (trial, winner) = gpu.trial(problem(4)).unwrap();
    assert!(trial.candidates.iter().all(|it| it.seconds.is_some()) && candidates[trial.winner] == winner);
    let bystander = reopen().0;
    gpu.tuning.record(problem(4), candidates[1]).unwrap();
    bystander.tuning.remember("anything", 1.0).unwrap();
    let path = gpu.tuning_file().unwrap().to_owned();
    drop(gpu);
    assert_silent(&validation);

    assert_eq!(reopen().0.choose(problem(3)), candidates[1]);
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace('4', "2")).unwrap();
    assert_eq!(reopen().0.choose(problem(3)), candidates[0]);
}

#[test]
fn a_layer_of_mixed_formats_decodes_in_seven_dispatches() {
    let (gpu, validation) = open_validated(None);
    let mut builder = Builder::new();
    Layer { values_dtype: DType::Q6_K, ..Layer::typical(DType::Q4_K) }.build(&mut builder);
    let dispatches = gpu.survey(&builder.finish().unwrap(), 1, CacheType::F16, &mut |it| gpu.choose(it)).unwrap();
    // The angles are computed once for all layers.
    let shaders = Vec::from_iter(dispatches.iter().map(|it| it.kernel.shader).filter(|&shader| shader != "angles"));
    assert_eq!(shaders, ["matvec", "matvec", "attention", "merge_splits", "matvec", "matvec", "matvec"]);
    assert_silent(&validation);
}

#[test]
fn the_scratch_for_a_batch_holds_every_smaller_one() {
    for case in check::table(DType::ALL, true).unwrap() {
        let most = scratch::bytes_for_up_to(&case.graph, 40);
        assert!((1..40).all(|tokens| scratch::bytes_for_up_to(&case.graph, tokens) <= most), "{}", case.name);
    }
}
