//! Many sequences at once.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    thread,
};

use fastrand::Rng;
use vkinfer::{
    Devices, Engine, EngineOptions, Error, Event, GenerateOptions, HostCompute, LoadOptions, Model, Request, RequestId,
    Sampling, Source, SplitMode, StopReason, backend::cpu::CpuBackend,
};

use crate::{
    command_line::Desk,
    compat::run_example,
    support::{
        assert_mentions, assert_within,
        devices::{Altered, Gpus, cards},
        families::Family,
        gguf::Gguf,
        logits, on_cpu, options,
        scripted::{END, letters, scripted},
        tiny::Tiny,
        tokens,
    },
};

const VOCABULARY: usize = 40;
const CONTEXT: usize = 96;
/// Dense, windowed and recurrent.
const KINDS: [&str; 3] = ["llama", "gemma3", "lfm2"];

fn load(family: &Family, options: &LoadOptions, context: usize, parallel: usize) -> Model {
    let mut options = options.clone();
    (options.context, options.parallel) = (Some(context), parallel);
    Model::load(family.folder.path(), &options).unwrap()
}

fn request(prompt: Vec<u32>, max_tokens: usize) -> Request {
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.sampling) = (Some(max_tokens), Sampling::greedy());
    let mut request = Request::new(prompt, options);
    request.tokens_only = true;
    request
}

#[derive(Default, Debug)]
struct Outcome {
    tokens: Vec<u32>,
    text: String,
    /// For each token, that of every token of the vocabulary.
    logprobs: Vec<f32>,
    progress: Vec<usize>,
    reused: usize,
    reason: Option<StopReason>,
}

type Outcomes = BTreeMap<RequestId, Outcome>;

fn record(events: Vec<Event>, outcomes: &mut Outcomes) {
    for event in events {
        let outcome = outcomes.entry(event.request()).or_default();
        assert_eq!(outcome.reason, None, "{event:?} comes after the end");
        match event {
            Event::Prompt { progress, .. } => outcome.progress.push(progress.done),
            Event::Token { token, text, logprobs, .. } => {
                outcome.tokens.push(token);
                outcome.text += &text;
                if let Some(logprobs) = logprobs {
                    assert!(logprobs.top.is_sorted_by(|a, b| a.1 >= b.1));
                    assert!(logprobs.top.contains(&(token, logprobs.chosen)));
                    outcome.logprobs.extend(BTreeMap::from_iter(logprobs.top).values());
                }
            }
            Event::Finished { reason, text, reused_tokens, .. } => {
                (outcome.reason, outcome.reused) = (Some(reason), reused_tokens);
                outcome.text += &text;
            }
            _ => unreachable!(),
        }
    }
}

fn finish(engine: &mut Engine, outcomes: &mut Outcomes) {
    while !engine.is_idle() {
        record(engine.step().unwrap(), outcomes);
    }
    let stats = engine.stats();
    assert_eq!((stats.running, stats.waiting, stats.used_tokens), (0, 0, 0), "a slot or a page has leaked");
}

fn run(engine: &mut Engine, requests: impl IntoIterator<Item = Request>) -> Vec<Outcome> {
    requests.into_iter().for_each(|request| _ = engine.add(request).unwrap());
    let mut outcomes = Outcomes::new();
    finish(engine, &mut outcomes);
    outcomes.into_values().collect()
}

/// Holds a reply against a session's logits, which other tests hold against `transformers`.
fn check_against_alone(alone: &Model, prompt: &[u32], outcome: &Outcome) {
    let Some((_, fed)) = outcome.tokens.split_last() else { return };
    let all = logits(alone, &[prompt, fed].concat());
    for (index, row) in all.chunks(VOCABULARY).skip(prompt.len() - 1).enumerate() {
        let total = row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let expected = Vec::from_iter(row.iter().map(|logit| logit - total));
        match outcome.logprobs.chunks(VOCABULARY).nth(index) {
            Some(found) => assert_within(found, &expected, 3e-3),
            // Then it was drawn greedily, from candidates that the device selected.
            None => assert!(row.iter().all(|logit| *logit <= row[outcome.tokens[index] as usize] + 0.02)),
        }
    }
}

/// Adds, cancels, extends and cuts requests at random, in a pool that is too small for them.
fn churn(name: &str, options: &LoadOptions, seed: u64, requests: usize) {
    let family = Family::named(name);
    let mut options = options.clone();
    options.batch = Some(24);
    let mut settings = EngineOptions::default();
    settings.host_cache_bytes = 100_000;
    let mut engine = load(&family, &options, CONTEXT, 4).engine(&settings).unwrap();

    let mut random = Rng::with_seed(seed);
    let (mut prompts, mut outcomes, mut cancelled) = (BTreeMap::new(), Outcomes::new(), Vec::new());
    let mut was_crowded = false;
    while prompts.len() < requests {
        match random.u32(..12) {
            0..3 => {
                let earlier = random.choice(&prompts).filter(|_| random.u32(..5) > 0);
                let reply = |id| outcomes.get(id).map_or(&[][..], |outcome| &outcome.tokens);
                let mut prompt =
                    earlier.map_or(Vec::new(), |(id, prompt): (_, &Vec<u32>)| [prompt, reply(id)].concat());
                prompt.truncate(random.usize(..=2 * prompt.len()).min(50));
                prompt.extend((0..random.usize(1..30)).map(|_| random.u32(..VOCABULARY as u32)));
                let mut request = request(prompt.clone(), random.usize(..20));
                request.snapshots = vec![random.usize(..prompt.len())];
                if random.u32(..3) > 0 {
                    request.logprobs = Some(VOCABULARY);
                    (request.options.sampling.temperature, request.options.sampling.seed) = (1.0, Some(seed));
                }
                prompts.insert(engine.add(request).unwrap(), prompt);
            }
            3 if random.bool() => {
                let is_live = |id: &&RequestId| outcomes.get(id).is_none_or(|outcome| outcome.reason.is_none());
                let id = random.choice(prompts.keys()).filter(is_live);
                id.into_iter().for_each(|&id| engine.cancel(id));
                cancelled.extend(id.copied());
            }
            _ => record(engine.step().unwrap(), &mut outcomes),
        }
        was_crowded |= engine.stats().waiting > 0 && engine.stats().running > 0;
    }
    finish(&mut engine, &mut outcomes);

    let alone = load(&family, &on_cpu(), CONTEXT, 1);
    for (id, prompt) in &prompts {
        let outcome = &outcomes[id];
        let reasons = [StopReason::TokenLimit, StopReason::ContextFull];
        assert_eq!(outcome.reason == Some(StopReason::Cancelled), cancelled.contains(id));
        assert!(cancelled.contains(id) || reasons.contains(&outcome.reason.unwrap()));
        assert!(cancelled.contains(id) || outcome.progress.last() == Some(&prompt.len()));
        assert!(outcome.progress.is_sorted_by(|a, b| a < b));
        check_against_alone(&alone, prompt, outcome);
    }
    assert!(was_crowded && outcomes.values().any(|outcome| outcome.reused > 0), "{name}: seed {seed} tests too little");
}

fn in_tensors(mut options: LoadOptions) -> LoadOptions {
    options.split_mode = SplitMode::Tensor;
    options
}

fn batching_cards(count: usize) -> Vec<Arc<Altered>> {
    (0..count).map(|_| Altered::card(1 << 30, |it| it.has_batches = true)).collect()
}

#[test]
fn random_requests_get_what_they_would_alone() {
    let mut options = on_cpu();
    options.devices = Devices::Open(vec![Arc::new(CpuBackend::new())]);
    for name in KINDS {
        (0..4).for_each(|seed| churn(name, &options, seed, 40));
    }
}

#[test]
fn random_requests_get_what_they_would_alone_in_both_splits() {
    for name in KINDS.into_iter().chain(["glm4moe", "qwen4exp", "gemma4 e", "deepseek v3", "nemotron_h"]) {
        churn(name, &options(&batching_cards(3)), 5, 30);
        churn(name, &in_tensors(options(&batching_cards(3))), 6, 30);
    }
}

#[test]
fn random_requests_get_what_they_would_alone_with_experts_in_ram() {
    for (compute, cache) in [(HostCompute::Gpu, 0), (HostCompute::Gpu, 150_000), (HostCompute::Cpu, 150_000)] {
        let mut options = options(&batching_cards(2));
        (options.host_expert_layers, options.host_compute, options.expert_cache) = (usize::MAX, compute, Some(cache));
        churn("glm4moe", &options, 7, 20);
        churn("glm4moe", &in_tensors(options), 8, 20);
    }
}

#[test]
fn random_requests_get_what_they_would_alone_on_a_released_backend() {
    for name in ["llama", "gemma3"] {
        churn(name, &options(&cards(&[1 << 30])), 9, 30);
        churn(name, &options(&cards(&[1 << 30; 2])), 10, 30);
        churn(name, &in_tensors(options(&cards(&[1 << 30; 2]))), 11, 30);
    }
    let mut streamed = options(&cards(&[1 << 30]));
    streamed.gpu_layers = Some(0);
    churn("mixtral", &streamed, 12, 20);
}

#[test]
fn random_requests_get_what_they_would_alone_on_gpus() {
    let gpus = Gpus::open(2);
    churn("gemma3", &options(&gpus[..1]), 13, 16);
    churn("llama", &in_tensors(options(&gpus)), 14, 16);
    churn("lfm2", &options(&gpus), 15, 16);
}

#[test]
fn a_prefix_of_many_requests_is_computed_and_stored_once() {
    let prefix = Vec::from_iter((0..2000).map(|index| index * index / 7 % VOCABULARY as u32));
    let mut options = on_cpu();
    options.devices = Devices::Open(vec![Arc::new(CpuBackend::new())]);
    for name in KINDS {
        let mut engine =
            load(&Family::named(name), &options, 2000 + 64 * 16, 32).engine(&EngineOptions::default()).unwrap();
        for own in 0..32 {
            engine.add(request([&prefix[..], &[own, 1, 2]].concat(), 8)).unwrap();
        }
        let (mut outcomes, mut most) = (Outcomes::new(), (0, 0));
        while !engine.is_idle() {
            record(engine.step().unwrap(), &mut outcomes);
            most = most.max((engine.stats().running, engine.stats().used_tokens));
        }
        assert_eq!(most, (32, 2000 + 32 * 16), "{name}");
        assert_eq!(outcomes.values().map(|outcome| 2000 - outcome.reused).sum::<usize>(), 2000, "{name}");
    }
}

#[test]
fn a_cache_may_be_larger_than_a_binding() {
    let (family, gpus) = (Family::named("llama"), Gpus::open(1));
    // A position takes 64 bytes, so the cache takes three bindings.
    let card =
        |has_batches| gpus.altered(|_, it| (it.capabilities.max_binding, it.has_batches) = (10_000, has_batches));
    let model = load(&family, &options(&card(true)), 400, 1);
    let alone = load(&family, &on_cpu(), 400, 1);
    let prompt = Vec::from_iter((0..340).map(|index| index * index / 7 % VOCABULARY as u32));
    assert_within(&logits(&model, &prompt), &logits(&alone, &prompt), 3e-3);

    let mut released = options(&card(false));
    released.context = Some(400);
    assert_mentions(Model::load(family.folder.path(), &released).unwrap_err(), &["156 positions, not 400"]);
}

fn engine_of(gguf: &Gguf, parallel: usize) -> Engine {
    let mut options = on_cpu();
    options.parallel = parallel;
    Model::load(Source::memory(gguf.bytes()), &options).unwrap().engine(&EngineOptions::default()).unwrap()
}

#[test]
fn events_carry_the_text_and_why_it_ended() {
    let mut engine = engine_of(&scripted(&[&letters("Yes,no"), &[END]]), 2);
    let with = |prompt: Vec<u32>, max_tokens, stop: &[&str]| {
        let mut request = request(prompt, max_tokens);
        (request.tokens_only, request.options.stop) = (false, stop.iter().map(|it| it.to_string()).collect());
        request
    };
    let requests = [
        with(vec![END], 99, &[]),
        with(vec![END], 99, &[",n"]),
        with(vec![END], 2, &["est"]),
        with(vec![END], 0, &[]),
        with(vec![END; 62], 99, &[]),
    ];
    let ends = run(&mut engine, requests).into_iter().map(|outcome| (outcome.text, outcome.reason.unwrap()));
    let expected = [
        ("Yes,no", StopReason::EndOfText),
        ("Yes", StopReason::StopString),
        ("Ye", StopReason::TokenLimit),
        ("", StopReason::TokenLimit),
        ("Yes", StopReason::ContextFull),
    ];
    assert_eq!(Vec::from_iter(ends), expected.map(|(text, reason)| (text.to_owned(), reason)));
}

#[test]
fn a_bad_request_is_refused_at_once_and_harms_no_other() {
    let mut gguf = Tiny::new(&[vkinfer::DType::F32], false).gguf();
    // Token 0 is not finite.
    gguf.tensor("token_embd.weight").bytes[..4].copy_from_slice(&f32::NAN.to_le_bytes());
    let mut engine = engine_of(&gguf, 2);
    assert!(matches!(engine.add(request(vec![1; 65], 1)), Err(Error::ContextFull { .. })));
    assert_mentions(engine.add(request(vec![], 1)).unwrap_err(), &["empty"]);
    assert_mentions(engine.add(request(vec![9999], 1)).unwrap_err(), &["9999", "vocabulary"]);
    assert!(engine.is_idle() && engine.step().unwrap().is_empty());

    let outcomes = run(&mut engine, [request(vec![5, 0, 7], 1), request(vec![5, 6, 7], 1), request(vec![5, 6], 1)]);
    let reasons = Vec::from_iter(outcomes.iter().map(|outcome| outcome.reason.unwrap()));
    assert_eq!(reasons, [StopReason::Failed, StopReason::TokenLimit, StopReason::TokenLimit]);
}

#[test]
fn no_request_is_lost_to_a_fault_that_passes() {
    let family = Family::named("lfm2");
    let alone = load(&family, &on_cpu(), CONTEXT, 1);
    let prompts = [20, 37, 5].map(|len| Vec::from_iter(tokens(len).iter().map(|token| token % VOCABULARY as u32)));
    let run = |failing_call: usize| {
        let card = |failing_call| Altered::card(1 << 30, |it| (it.has_batches, it.failing_call) = (true, failing_call));
        let cards = [card(failing_call), card(0)];
        let mut engine = load(&family, &options(&cards), CONTEXT, 3).engine(&EngineOptions::default()).unwrap();
        let before = cards[0].calls.load(Relaxed);
        prompts.iter().for_each(|prompt| _ = engine.add(request(prompt.clone(), 5)).unwrap());
        let (mut outcomes, mut faults) = (Outcomes::new(), 0);
        while !engine.is_idle() {
            engine.step().map_or_else(|_| faults += 1, |events| record(events, &mut outcomes));
        }
        for (prompt, outcome) in prompts.iter().zip(outcomes.values()) {
            assert_eq!(outcome.tokens.len(), 5);
            check_against_alone(&alone, prompt, outcome);
        }
        (faults, before + 1..=cards[0].calls.load(Relaxed))
    };
    let (faults, calls) = run(0);
    assert!(faults == 0 && calls.clone().count() > 5);
    calls.for_each(|call| assert_eq!(run(call).0, 1, "call {call}"));
}

#[test]
fn each_device_keeps_its_thread() {
    for split_mode in [SplitMode::Layer, SplitMode::Tensor] {
        let threads = Arc::new(Mutex::new(HashSet::new()));
        let heard = threads.clone();
        let listener = Arc::new(move |_| _ = heard.lock().unwrap().insert(thread::current().id()));
        let mut options =
            options(&[(); 2].map(|()| Altered::card(1 << 30, |it| it.on_submit = Some(listener.clone()))));
        options.split_mode = split_mode;
        let mut engine = load(&Family::named("llama"), &options, CONTEXT, 2).engine(&EngineOptions::default()).unwrap();
        run(&mut engine, [request(vec![1], 9), request(vec![2], 9)]);
        assert_eq!(threads.lock().unwrap().len(), 2, "{split_mode}");
    }
}

#[test]
fn the_example_answers_several_questions() {
    let desk = Desk::new();
    desk.write("scripted.gguf", scripted(&[&letters("Yes"), &[END]]).bytes());
    assert_eq!(run_example(&desk, "engine", &["scripted.gguf", "Is it?", "So?"]), "Is it?\nYes\n\nSo?\nYes\n\n");
}

#[test]
fn bench_decodes_sequences_together() {
    let desk = Desk::new();
    let report = desk.json("bench -m tiny.gguf --backend cpu -p 4 -n 3 -d 5 -r 2 --parallel 3");
    assert!(report["parallel"] == 3 && report["decode_tps"].as_f64().unwrap() > 0.0, "{report}");
    let refusal = desk.run("bench -m tiny.gguf --backend cpu -p 0 -n 30 -c 64 --parallel 3", 1);
    assert_mentions(refusal.err, &["3 sequences", "--ctx-size"]);
}
