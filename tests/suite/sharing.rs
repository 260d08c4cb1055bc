//! Host memory that every device reads.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use vkinfer::{
    Devices, Error, HostRegion, LoadMode, Model, Rung, Source,
    backend::{Backend, Bindings, Step, Transfer},
    graph::Builder,
};

use crate::support::{
    assert_close, assert_mentions,
    devices::{Altered, Gpus, Imports, Validated},
    logits, options,
    tiny::Tiny,
    tokens,
};

fn rungs(model: &Model) -> Vec<Rung> {
    model.plan().devices.iter().map(|device| device.rung).collect()
}

fn from_a_stream() -> Source {
    Source::stream(std::io::Cursor::new(Tiny::usual().gguf().bytes()))
}

/// The imports that both devices made, less the page that each was probed with.
fn common_imports(devices: &[Arc<Altered>]) -> usize {
    let [first, second] = [0, 1].map(|index| devices[index].imported.lock().unwrap().clone());
    first.iter().filter(|it| it.len() > 4096 && second.iter().any(|other| other.contains(&it.start))).count()
}

#[test]
fn a_failed_host_allocation_is_an_error_and_not_a_buffer() {
    let gpus = Gpus::open(1);
    assert!(matches!(HostRegion::allocate(1 << 60, 4096), Err(Error::OutOfHostMemory { .. })));
    assert!(matches!(gpus[0].allocate_host(1 << 60), Err(Error::OutOfDeviceMemory { .. })));
    assert!(matches!(gpus[0].allocate(1 << 60), Err(Error::OutOfDeviceMemory { .. })));
}

#[test]
fn choosing_devices_explicitly_keeps_sharing_on() {
    let validated = Validated::new();
    let mut options = crate::support::on_cpu();
    (options.devices, options.tensor_split) = (Devices::Vulkan(validated.options("2, 0")), Some(vec![1.0; 2]));
    let model = Model::load(from_a_stream(), &options).unwrap();
    assert_eq!(rungs(&model), [Rung::Shared; 2]);
    assert!(model.plan().devices[0].name.starts_with("GPU 2"));
}

#[test]
fn tensors_stay_aligned_when_no_device_imports() {
    let (gpus, tiny, tokens) = (Gpus::open(2), Tiny::usual(), tokens(10));
    let mut gguf = tiny.gguf();
    gguf.alignment = 1;
    let mut options = options(&gpus.altered(|_, it| it.imports = Imports::Nothing));
    options.gpu_layers = Some(0);
    let model = Model::load(Source::memory(gguf.bytes()), &options).unwrap();
    assert_eq!(rungs(&model), [Rung::Staged; 2]);
    assert_close(&logits(&model, &tokens), &tiny.logits(&tokens));
}

#[test]
fn uploads_and_hand_overs_go_through_one_allocation() {
    let gpus = Gpus::open(2);
    let devices = gpus.altered(|_, _| {});
    let model = Model::load(from_a_stream(), &options(&devices)).unwrap();
    assert_eq!(common_imports(&devices), 1, "the ring");
    model.session().unwrap();
    assert_eq!(common_imports(&devices), 2, "the ring and the hand-over");
    assert!(devices[0].host_allocated.load(Relaxed) < 4096, "it staged nothing itself");
}

#[test]
fn a_weight_that_two_devices_read_is_in_ram_once() {
    let (gpus, tiny, tokens) = (Gpus::open(2), Tiny::usual(), tokens(10));
    let devices = gpus.altered(|_, it| it.imports = Imports::Writable);
    let mut options = options(&devices);
    options.gpu_layers = Some(0);
    let model = Model::load(from_a_stream(), &options).unwrap();
    let plan = model.plan();
    let tied_table = 301 * 256 / 32 * 34;
    assert_eq!(plan.devices.iter().map(|it| it.host_weight_bytes).sum::<usize>(), plan.host_bytes + tied_table);
    assert_eq!(common_imports(&devices), 2, "the weights and the ring");
    assert!(devices.iter().all(|it| it.copied.load(Relaxed) < 10_000), "only vectors were uploaded");
    assert_close(&logits(&model, &tokens), &tiny.logits(&tokens));
}

#[test]
fn each_device_takes_the_first_rung_that_works() {
    let (gpus, tiny, tokens) = (Gpus::open(3), Tiny::usual(), tokens(10));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, tiny.gguf().bytes()).unwrap();
    let cases = [
        ([Imports::Anything, Imports::Writable, Imports::Nothing], [Rung::InPlace, Rung::Shared, Rung::Staged]),
        ([Imports::UpTo(4096), Imports::Anything, Imports::Lies], [Rung::Staged, Rung::InPlace, Rung::Staged]),
    ];
    for (imports, expected) in cases {
        let mut options = options(&gpus.altered(|index, it| it.imports = imports[index]));
        (options.gpu_layers, options.mode) = (Some(0), LoadMode::Mmap);
        let model = Model::load(file.path(), &options).unwrap();
        assert_eq!(rungs(&model), expected);
        assert_mentions(
            &model.plan().devices[2].reason,
            &[if imports[2] == Imports::Lies { "other bytes" } else { "not this kind" }],
        );
        assert_close(&logits(&model, &tokens), &tiny.logits(&tokens));
    }
}

#[test]
fn turning_sharing_off_imports_nothing() {
    let (gpus, tiny, tokens) = (Gpus::open(2), Tiny::usual(), tokens(10));
    let devices = gpus.altered(|_, _| {});
    let mut options = options(&devices);
    (options.shared_host, options.gpu_layers) = (false, Some(1));
    let model = Model::load(Source::memory(tiny.gguf().bytes()), &options).unwrap();
    assert_close(&logits(&model, &tokens), &tiny.logits(&tokens));
    assert!(devices.iter().all(|it| it.imported.lock().unwrap().is_empty()));
}

#[test]
fn bytes_that_a_gpu_writes_cannot_be_borrowed_meanwhile() {
    const BYTES: usize = 32 << 20;
    let gpus = Gpus::open(1);
    let from = gpus[0].allocate_host(BYTES).unwrap();
    from.host().unwrap().write().unwrap().fill(7);
    let region = HostRegion::allocate(BYTES, 1).unwrap();
    let copy = [Transfer::new(from, &gpus[0].import(&region).unwrap()).unwrap()];

    let held = region.slice(BYTES - 1, 1).unwrap().read().unwrap();
    assert_mentions(gpus[0].copy(&copy).err().unwrap(), &["borrowed"]);
    assert_eq!(*held, [0]);
    drop(held);
    let _never_waited_for = gpus[0].copy(&copy).unwrap();
    assert_eq!(region.read().unwrap()[BYTES - 1], 7);
}

#[test]
fn the_output_of_a_program_is_borrowed_only_once_it_is_there() {
    const NUMBERS: usize = 1 << 20;
    let gpus = Gpus::open(1);
    let mut graph = Builder::new();
    let x = graph.input(NUMBERS);
    graph.scale(x, 2.0);
    let graph = graph.finish().unwrap();
    let [input, output] = [(); 2].map(|()| gpus[0].allocate_host(4 * NUMBERS).unwrap());
    input.host().unwrap().write().unwrap().copy_from_slice(bytemuck::cast_slice(&vec![1.5f32; NUMBERS]));
    let mut bindings = Bindings::new(1, gpus[0].allocate(gpus[0].scratch_bytes(&graph, 1)).unwrap(), output.clone());
    bindings.inputs.push(input);
    let mut program = gpus[0].compile(&graph, &bindings).unwrap();

    let held = output.host().unwrap().read().unwrap();
    assert_mentions(program.submit(Step::new(0, &[])).unwrap_err(), &["borrowed"]);
    drop(held);
    program.submit(Step::new(0, &[])).unwrap();
    assert_eq!(output.host().unwrap().read().unwrap()[4 * NUMBERS - 4..], 3f32.to_ne_bytes());
}
