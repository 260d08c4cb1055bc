//! Devices that work at once: pipelined prompts and tensor splits.

use std::{
    io::{self, Cursor, Read, Seek, SeekFrom},
    sync::{
        Arc, Barrier,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use vkinfer::{
    DType, Error, LoadOptions, Model, ModelFile, Sampler, Sampling, Source, SplitMode, backend::Backend, internal,
};

use crate::support::{
    assert_close, assert_mentions,
    devices::{Altered, Gpus, Imports, cards},
    families::Family,
    logits, options,
    tiny::{Tiny, VOCABULARY},
    tokens,
};

fn by_tensors(devices: &[Arc<Altered>], shares: &[f32]) -> LoadOptions {
    let mut options = options(devices);
    (options.split_mode, options.tensor_split, options.batch) = (SplitMode::Tensor, Some(shares.into()), Some(10));
    options
}

fn file() -> ModelFile {
    ModelFile::open(Source::memory(Tiny::usual().gguf().bytes())).unwrap()
}

#[test]
fn a_tensor_split_of_any_architecture_in_any_shares_matches_transformers() {
    for family in Family::all() {
        for shares in [&[1.0, 1.0][..], &[3.0, 1.0], &[1.0, 1.0, 1.0], &[100.0, 0.0, 1.0, 1.0]] {
            family.check(&family.load(&by_tensors(&cards(&vec![64 << 20; shares.len()]), shares)));
        }
    }
}

#[test]
fn gpus_that_share_memory_and_one_that_does_not_agree_and_repeat() {
    let (gpus, tiny, tokens) = (Gpus::open(3), Tiny::new(&[DType::Q4_K], false), tokens(11));
    let devices =
        gpus.altered(|index, it| it.imports = [Imports::Anything, Imports::Nothing, Imports::Writable][index]);
    let model = Model::load(Source::memory(tiny.gguf().bytes()), &by_tensors(&devices, &[1.0; 3])).unwrap();
    assert_eq!(model.plan().exchanges, 2 * 3 + 1);
    let found = logits(&model, &tokens);
    assert_close(&found, &tiny.logits(&tokens));
    assert_eq!(found, logits(&model, &tokens));

    let (mut session, mut settings) = (model.session().unwrap(), Sampling::default());
    (settings.seed, settings.temperature) = (Some(5), 3.0);
    let (mut ours, mut hosts) = (Sampler::new(&settings).unwrap(), Sampler::new(&settings).unwrap());
    session.feed(&tokens).unwrap();
    (0..20)
        .for_each(|_| assert_eq!(session.sample(&mut ours).unwrap(), hosts.sample(&found[10 * VOCABULARY..]).unwrap()));
}

#[test]
fn a_tensor_split_reads_each_byte_once() {
    struct Counted(Cursor<Vec<u8>>, Arc<AtomicUsize>);
    impl Read for Counted {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(buffer).inspect(|count| _ = self.1.fetch_add(*count, Relaxed))
        }
    }
    impl Seek for Counted {
        fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
            self.0.seek(to)
        }
    }
    let (gpus, bytes, count) = (Gpus::open(2), Tiny::usual().gguf().bytes(), Arc::<AtomicUsize>::default());
    let options = by_tensors(&gpus.altered(|_, _| {}), &[1.0, 1.0]);
    let file = ModelFile::open(Source::seekable(Counted(Cursor::new(bytes.clone()), count.clone()))).unwrap();
    count.store(0, Relaxed);
    let models =
        [file.load(&options).unwrap(), Model::load(Source::stream(Cursor::new(bytes.clone())), &options).unwrap()];
    assert!(count.load(Relaxed) <= bytes.len());
    models.iter().for_each(|model| internal::verify(model, Source::memory(bytes.clone())).unwrap());
}

#[test]
fn in_a_prompt_the_first_device_does_not_wait_for_the_second() {
    // The second step of the first device and the first step of the second can only pass this together.
    let meeting = Arc::new(Barrier::new(2));
    let devices = [2, 1].map(|step| {
        let meeting = meeting.clone();
        let meet = move |count| (count == step).then(|| meeting.wait()).map_or((), drop);
        Altered::card(64 << 20, |it| it.on_submit = Some(Arc::new(meet)))
    });
    let mut session = file().load(&options(&devices)).unwrap().session().unwrap();
    session.feed(&tokens(60)).unwrap();
    assert_close(session.logits().unwrap(), &Tiny::usual().logits(&tokens(60))[59 * VOCABULARY..]);
}

#[test]
fn a_pipeline_of_gpus_follows_the_formulas() {
    let (gpus, tiny) = (Gpus::open(3), Tiny::usual());
    let mut options = options(&gpus.altered(|index, it| it.imports = [Imports::Anything, Imports::Nothing][index / 2]));
    options.batch = Some(10);
    assert_close(&logits(&file().load(&options).unwrap(), &tokens(61)), &tiny.logits(&tokens(61)));
}

#[test]
fn a_cancelled_prompt_keeps_its_finished_steps_and_can_go_on() {
    for split_mode in [SplitMode::Layer, SplitMode::Tensor] {
        let mut options = by_tensors(&cards(&[64 << 20; 2]), &[1.0; 2]);
        (options.split_mode, options.batch) = (split_mode, Some(4));
        let mut session = file().load(&options).unwrap().session().unwrap();
        let canceller = session.canceller();
        assert!(matches!(session.feed_with_logits(&tokens(60), |_| canceller.cancel()), Err(Error::Cancelled)));
        let kept = session.tokens().len();
        assert!((4..=16).contains(&kept), "{kept}");
        session.feed(&tokens(60)[kept..]).unwrap();
        assert_close(session.logits().unwrap(), &Tiny::usual().logits(&tokens(60))[59 * VOCABULARY..]);
    }
}

#[test]
fn shares_follow_speed_as_far_as_memory_allows() {
    let plan = |split_mode, memories: [usize; 2]| {
        let devices = [0, 1].map(|index| Altered::card(memories[index] << 10, |it| it.speed = Some([1e9, 3e9][index])));
        let mut options = options(&devices);
        (options.split_mode, options.tensor_split, options.batch) = (split_mode, None, Some(1));
        file().plan(&options).unwrap()
    };
    let share = |plan: &vkinfer::Plan| {
        plan.devices[1].weight_bytes as f64 / (plan.devices[0].weight_bytes + plan.devices[1].weight_bytes) as f64
    };
    let roomy = plan(SplitMode::Tensor, [9000, 9000]);
    assert_mentions(&roomy.split_reason, &["0.33 : 1.00"]);
    assert!((0.68..0.82).contains(&share(&roomy)), "{roomy:#?}");
    let tight = plan(SplitMode::Tensor, [9000, 1100]);
    assert!(tight.host_bytes == 0 && (0.3..0.5).contains(&share(&tight)), "{tight:#?}");
    assert_eq!(plan(SplitMode::Layer, [2100, 2000]).devices[1].layers, 1..3);
}

#[test]
fn the_default_is_a_tensor_split_only_where_that_measured_faster() {
    let devices = cards(&[64 << 20; 2]);
    let (options, source) = (options(&devices), || Source::memory(Tiny::usual().gguf().bytes()));
    assert_eq!(file().plan(&options).unwrap().split_mode, SplitMode::Layer);
    let trial = vkinfer::tune_split(source, &options).unwrap();
    let (key, gain) = devices[0].memory_of_measurements.lock().unwrap().pop_first().unwrap();
    assert_eq!(gain, trial.tensor_tps / trial.layer_tps);
    for (gain, expected) in [(1.5, SplitMode::Tensor), (1.01, SplitMode::Layer)] {
        devices[0].remember(&key, gain).unwrap();
        let plan = file().plan(&options).unwrap();
        assert_eq!(plan.split_mode, expected);
        assert_mentions(plan.split_reason, &[&gain.to_string()]);
    }
}
