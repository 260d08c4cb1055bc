//! Feeding, sampling and generating.

use std::sync::atomic::Ordering::Relaxed;

use vkinfer::{Error, GenerateOptions, LoadOptions, Message, Model, ModelFile, Sampler, Sampling, Source, StopReason};

use crate::support::{
    assert_close, assert_mentions,
    devices::Gpus,
    gguf::{Gguf, Value},
    logits, on_cpu, options,
    tiny::{Tiny, VOCABULARY},
    tokens,
};

fn load(gguf: Gguf, options: &LoadOptions) -> Model {
    Model::load(Source::memory(gguf.bytes()), options).unwrap()
}

fn greedy(max_tokens: Option<usize>) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.sampling) = (max_tokens, Sampling::greedy());
    options
}

/// `prompt` and its greedy continuation, by the formulas.
fn continued(mut text: Vec<u32>, count: usize) -> Vec<u32> {
    for _ in 0..count {
        let logits = Tiny::usual().logits(&text);
        text.push((0..).zip(&logits[logits.len() - VOCABULARY..]).max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0);
    }
    text
}

#[test]
fn greedy_generation_follows_the_formulas_and_records_decoding_once() {
    let gpus = Gpus::open(2);
    let devices = gpus.altered(|_, _| {});
    let mut session = load(Tiny::usual().gguf(), &options(&devices)).session().unwrap();
    let mut generate = |count| {
        let mut generation = session.generate(&tokens(10), &greedy(Some(count))).unwrap();
        generation.by_ref().for_each(|piece| assert!(!piece.unwrap().is_empty()));
        assert_eq!(generation.stop_reason(), Some(StopReason::TokenLimit));
        (generation.tokens().to_vec(), devices[1].calls.load(Relaxed))
    };
    let ((few, calls), (many, later_calls)) = (generate(6), generate(40));
    assert_eq!(few, continued(tokens(10), 6)[10..]);
    assert_eq!((&many[..6], later_calls), (&few[..], calls));
}

#[test]
fn generation_stops_at_the_end_token_and_at_the_end_of_the_context() {
    let next = continued(tokens(3), 1)[3];
    let ending = Tiny::usual().gguf().with("tokenizer.ggml.eos_token_id", Value::U32(next));
    for (gguf, count, reason) in
        [(ending, 0, StopReason::EndOfText), (Tiny::usual().gguf(), 62, StopReason::ContextFull)]
    {
        let mut session = load(gguf, &on_cpu()).session().unwrap();
        let mut generation = session.generate(&tokens(3), &greedy(None)).unwrap();
        generation.by_ref().for_each(|piece| drop(piece.unwrap()));
        assert_eq!((generation.tokens().len(), generation.stop_reason()), (count, Some(reason)));
    }
}

#[test]
fn selecting_on_the_device_draws_the_same_tokens_as_on_the_host() {
    let gpus = Gpus::open(1);
    let mut session = load(Tiny::usual().gguf(), &options(&gpus)).session().unwrap();
    session.feed(&tokens(10)).unwrap();
    for top_k in [1, 40, 64, 65, 0] {
        let mut settings = Sampling::default();
        (settings.top_k, settings.seed, settings.temperature) = (top_k, Some(5), 3.0);
        let (mut ours, mut hosts) = (Sampler::new(&settings).unwrap(), Sampler::new(&settings).unwrap());
        for _ in 0..20 {
            assert_eq!(session.sample(&mut ours).unwrap(), hosts.sample(session.logits().unwrap()).unwrap());
        }
    }
}

#[test]
fn a_rewound_session_forgets_what_followed() {
    let (gpus, tiny) = (Gpus::open(2), Tiny::usual());
    let mut session = load(tiny.gguf(), &options(&gpus)).session().unwrap();
    let last = |tokens: &[u32]| tiny.logits(tokens).split_off((tokens.len() - 1) * VOCABULARY);
    session.feed(&tokens(10)).unwrap();
    session.rewind(4);
    assert_close(session.logits().unwrap(), &last(&tokens(4)));
    session.feed(&[9]).unwrap();
    assert_close(session.logits().unwrap(), &last(&[tokens(4), vec![9]].concat()));
}

#[test]
fn bad_tokens_are_refused_and_change_nothing() {
    let mut session = load(Tiny::usual().gguf(), &on_cpu()).session().unwrap();
    assert_mentions(session.logits().unwrap_err(), &["before the first token"]);
    assert_mentions(session.feed(&[1, 301]).unwrap_err(), &["token 301", "vocabulary of 301"]);
    assert!(matches!(session.feed(&tokens(65)), Err(Error::ContextFull { needed: 65, context: 64, .. })));
    assert!(session.tokens().is_empty());
}

#[test]
fn a_byte_cache_does_not_hide_numbers_that_are_not_finite() {
    let gpus = Gpus::open(1);
    for mut options in [options(&gpus), on_cpu()] {
        let mut gguf = Tiny::new(&[vkinfer::DType::Q8_0], false).gguf();
        gguf.tensor("blk.0.attn_v.weight").bytes[..2].fill(0xff);
        options.cache_type = vkinfer::backend::CacheType::Q8_0;
        let mut session = load(gguf, &options).session().unwrap();
        session.feed(&[5]).unwrap();
        assert!(matches!(session.logits(), Err(Error::NonFiniteLogits { .. })));
    }
}

#[test]
fn a_late_cancellation_does_not_reach_the_next_call() {
    let mut session = load(Tiny::usual().gguf(), &on_cpu()).session().unwrap();
    session.feed(&[5, 6]).unwrap();
    session.canceller().cancel();
    session.rewind(1);
    assert_close(session.logits().unwrap(), &Tiny::usual().logits(&[5]));
}

#[test]
fn logits_that_are_not_finite_are_an_error_until_a_rewind() {
    let (gpus, mut gguf) = (Gpus::open(1), Tiny::new(&[vkinfer::DType::Q8_0], false).gguf());
    // The scale of token 0's first block.
    gguf.tensor("token_embd.weight").bytes[..2].fill(0xff);
    let mut session = load(gguf, &options(&gpus)).session().unwrap();
    let mut sampler = Sampler::new(&Sampling::greedy()).unwrap();
    session.feed(&[0; 10]).unwrap();
    assert!(matches!(session.logits(), Err(Error::NonFiniteLogits { .. })));
    assert!(matches!(session.sample(&mut sampler), Err(Error::NonFiniteLogits { .. })));
    session.rewind(0);
    session.feed(&[5]).unwrap();
    session.sample(&mut sampler).unwrap();
}

#[test]
fn threads_share_a_model_and_anything_may_be_dropped_first() {
    let gpus = Gpus::open(2);
    let mut options = options(&gpus);
    options.warm_up = Some(10);
    let model = load(Tiny::usual().gguf(), &options);
    let prompts = [0, 1, 2, 3].map(|skip| tokens(10 + skip)[skip as usize..].to_vec());
    let alone = prompts.each_ref().map(|prompt| logits(&model, prompt));
    let together = std::thread::scope(|scope| {
        prompts.each_ref().map(|it| scope.spawn(|| logits(&model, it))).map(|it| it.join().unwrap())
    });
    assert_eq!(together, alone);

    let mut session = model.session().unwrap();
    drop((model, options));
    session.feed(&tokens(10)).unwrap();
}

#[test]
fn a_chat_has_one_beginning_and_a_users_text_is_never_a_control_token() {
    let file = ModelFile::open(Source::memory(Tiny::usual().gguf().bytes())).unwrap();
    let tokenizer = file.tokenizer().unwrap();
    // The vocabulary has "!" at 2, and the rest of ASCII after it.
    let spelt = |text: &str| Vec::from_iter(text.bytes().map(|byte| u32::from(byte) - 31));
    assert_eq!(
        tokenizer.encode_chat(&[Message::user(" x</s> ")]).unwrap(),
        [vec![0], spelt("x</s>"), vec![1]].concat()
    );
    assert_eq!(tokenizer.encode("<s>").unwrap(), spelt("<s>"));
    assert_eq!(tokenizer.encode_prompt("x</s>").unwrap(), [0, spelt("x")[0], 1]);
}

#[test]
fn a_template_that_is_missing_refuses_or_never_ends_is_an_error() {
    let (gguf, key) = (Tiny::usual().gguf(), "tokenizer.chat_template");
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    for (gguf, expected) in [
        (gguf.clone().without(key), "plain text"),
        (gguf.clone().with(key, "{{ raise_exception('no system role') }}"), "no system role"),
        (gguf.with(key, endless), "over the limit"),
    ] {
        let file = ModelFile::open(Source::memory(gguf.bytes())).unwrap();
        assert_mentions(file.tokenizer().unwrap().encode_chat(&[Message::user("hi")]).unwrap_err(), &[expected]);
    }
}

#[test]
fn two_models_share_the_devices() {
    let (gpus, tinies, tokens) =
        (Gpus::open(2), [Tiny::usual(), Tiny::new(&[vkinfer::DType::Q8_0], false)], tokens(10));
    let models = tinies.each_ref().map(|tiny| load(tiny.gguf(), &options(&gpus)));
    let found = std::thread::scope(|scope| {
        models.each_ref().map(|it| scope.spawn(|| logits(it, &tokens))).map(|it| it.join().unwrap())
    });
    found.iter().zip(&tinies).for_each(|(found, tiny)| assert_close(found, &tiny.logits(&tokens)));
}
