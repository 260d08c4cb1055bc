//! Several tokens in a pass. Whatever is drafted, a reply is the one that it would have been.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Value as Json, json};
use vkinfer::{
    Constraint, DraftStats, Engine, EngineOptions, Event, GenerateOptions, Grammar, LoadOptions, Model, ModelFile,
    Request, Sampling, Source, Speculation, SplitMode, backend::cpu::CpuBackend,
};

use crate::{
    command_line::Desk,
    support::{
        assert_mentions,
        devices::{Altered, Gpus, cards},
        families::Family,
        gguf::Gguf,
        on_cpu, options,
        puppet::puppet,
        scripted::{END, letters, scripted},
        served::Served,
        tiny::Tiny,
    },
};

/// Dense, windowed, recurrent in two ways, and with experts.
const KINDS: [&str; 5] = ["llama", "gemma3", "lfm2", "qwen35", "qwen3moe"];
const WITH_BLOCKS: [&str; 3] = ["qwen35 mtp", "qwen35moe mtp", "glm4moe mtp"];

fn load(mut file: ModelFile, draft: Option<Source>, speculation: Speculation, options: &LoadOptions) -> Model {
    let mut options = options.clone();
    (options.speculation, options.context, options.batch) = (speculation, Some(400), Some(24));
    draft.into_iter().for_each(|draft| file.set_draft(draft).unwrap());
    file.load(&options).unwrap()
}

fn of_family(family: &Family, draft: Option<&Family>, speculation: Speculation, options: &LoadOptions) -> Model {
    load(ModelFile::open(family.folder.path()).unwrap(), draft.map(|it| it.folder.path().into()), speculation, options)
}

/// Its drafts do not depend on how long anything takes.
fn eager(model: &Model, longest: usize) -> Engine {
    let mut options = EngineOptions::default();
    (options.always_drafts, options.longest_draft) = (true, longest);
    model.engine(&options).unwrap()
}

fn request(prompt: Vec<u32>, max_tokens: usize, temperature: f32) -> Request {
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.sampling.temperature, options.sampling.seed) =
        (Some(max_tokens), temperature, Some(7));
    let mut request = Request::new(prompt, options);
    request.tokens_only = true;
    request
}

/// Each request's tokens, and the sum of their statistics.
fn run(engine: &mut Engine, requests: &[Request]) -> (Vec<Vec<u32>>, DraftStats) {
    requests.iter().for_each(|request| _ = engine.add(request.clone()).unwrap());
    let (mut replies, mut total) = (BTreeMap::<_, Vec<u32>>::new(), DraftStats::default());
    while !engine.is_idle() {
        for event in engine.step().unwrap() {
            match event {
                Event::Token { request, token, .. } => replies.entry(request).or_default().push(token),
                Event::Finished { error: Some(error), .. } => panic!("{error}"),
                Event::Finished { drafts, .. } => {
                    (total.passes, total.tokens) = (total.passes + drafts.passes, total.tokens + drafts.tokens);
                    (total.drafted, total.accepted) =
                        (total.drafted + drafts.drafted, total.accepted + drafts.accepted);
                }
                _ => {}
            }
        }
    }
    assert_eq!(engine.stats().used_tokens, 0, "a page has leaked");
    (replies.into_values().collect(), total)
}

#[test]
fn right_wrong_and_partly_right_drafts_leave_the_tokens_as_they_were() {
    let stranger = Family::named("granite");
    for family in KINDS.map(Family::named) {
        let mut penalised = request(Family::tokens(), 40, 0.0);
        penalised.options.sampling.frequency_penalty = 0.7;
        // The first goes past a reply's snapshot.
        let [greedy, warm] = [(130, 0.0), (40, 1.0)].map(|(count, heat)| request(Family::tokens(), count, heat));
        let mut plain = eager(&of_family(&family, None, Speculation::None, &on_cpu()), 0);
        for (draft, speculation, request, acceptance) in [
            (Some(&family), Speculation::Auto, &greedy, 1.0..=1.0),
            (Some(&family), Speculation::Auto, &warm, 0.03..=0.9),
            (Some(&stranger), Speculation::Auto, &warm, 0.0..=0.1),
            (Some(&family), Speculation::Auto, &penalised, 0.03..=0.9),
            (None, Speculation::Ngram, &greedy, 0.0..=1.0),
        ] {
            let requests = std::slice::from_ref(request);
            let (found, stats) = run(&mut eager(&of_family(&family, draft, speculation, &on_cpu()), 4), requests);
            assert_eq!(found, run(&mut plain, requests).0, "{}", family.name);
            assert!(acceptance.contains(&stats.acceptance().unwrap()), "{}: {stats:?}", family.name);
            assert_eq!(stats.tokens, stats.passes + stats.accepted);
        }
    }
}

/// Only a drafter whose pages and slots are all as they should be agrees with its twin on every token.
#[test]
fn a_draft_model_keeps_step_through_shared_prefixes_evictions_and_several_devices() {
    for (name, devices) in [("llama", 1), ("gemma3", 3), ("qwen35", 1), ("qwen35", 2)] {
        let family = Family::named(name);
        let with_batches = |_| Altered::card(64 << 20, |it| it.has_batches = devices == 1);
        let mut options = options(&Vec::from_iter((0..devices).map(with_batches)));
        options.parallel = 3;
        let prompt = |own: u32, count: u32| {
            [Family::tokens(), Family::tokens(), Vec::from_iter((0..count).map(|it| (it * own) % 40))].concat()
        };
        let requests = Vec::from_iter((1..6).map(|own| request(prompt(own, 25 * own), 30, 0.0)));
        let mut engine = eager(&of_family(&family, Some(&family), Speculation::Auto, &options), 3);
        let expected = run(&mut eager(&of_family(&family, None, Speculation::None, &options), 0), &requests).0;
        for _ in 0..2 {
            let (found, stats) = run(&mut engine, &requests);
            assert_eq!(found, expected, "{name}");
            assert!(stats.accepted == stats.drafted && stats.drafted > 30, "{name} on {devices}: {stats:?}");
        }
    }
}

#[test]
fn gpus_check_drafts_in_either_split_and_with_experts_in_ram() {
    let gpus = Gpus::open(2);
    for (name, split_mode) in [("qwen35moe mtp", SplitMode::Layer), ("glm4moe mtp", SplitMode::Tensor)] {
        let family = Family::named(name);
        let mut options = options(&gpus);
        (options.split_mode, options.host_expert_layers) = (split_mode, usize::MAX);
        let model = of_family(&family, None, Speculation::Mtp, &options);
        family.check_block(&model);
        let requests = [request(Family::tokens(), 12, 0.0)];
        let (found, stats) = run(&mut eager(&model, 1), &requests);
        assert_eq!(found, run(&mut eager(&of_family(&family, None, Speculation::None, &on_cpu()), 0), &requests).0);
        assert!(stats.drafted > 3, "{stats:?}");
    }
}

/// The block alone, as llama.cpp's converter writes it, and the model without.
fn apart(whole: &Gguf) -> [Gguf; 2] {
    let projection = whole.tensors.iter().find(|it| it.name.ends_with("nextn.eh_proj.weight")).unwrap();
    let is_of_block = |name: &str| name.starts_with(projection.name.strip_suffix("nextn.eh_proj.weight").unwrap());
    let [mut block, mut model] = [whole.clone(), whole.clone()];
    block.tensors.retain(|it| is_of_block(&it.name) || !it.name.starts_with("blk."));
    model.tensors.retain(|it| !is_of_block(&it.name));
    [block, model]
}

#[test]
fn prediction_blocks_match_transformers_from_a_folder_a_gguf_and_a_file_of_their_own() {
    let open = |gguf: &Gguf| ModelFile::open(Source::memory(gguf.bytes())).unwrap();
    for mut family in WITH_BLOCKS.map(Family::named) {
        family.check_block(&of_family(&family, None, Speculation::Auto, &on_cpu()));
        let whole = family.convert();
        let [block, model] = apart(&whole);
        let together = load(open(&whole), None, Speculation::Mtp, &options(&cards(&[64 << 20; 2])));
        family.check_block(&together);
        family.check_block(&load(open(&model), Some(Source::memory(block.bytes())), Speculation::Auto, &on_cpu()));

        let requests = [request(Family::tokens(), 40, 1.0)];
        let (found, stats) = run(&mut eager(&together, 3), &requests);
        assert_eq!(found, run(&mut eager(&load(open(&model), None, Speculation::None, &on_cpu()), 0), &requests).0);
        assert!(stats.drafted > 40, "{stats:?}");
    }
}

/// Random weights agree with their model too seldom to show that the block gets the right states in a reply.
#[test]
fn a_block_drafts_in_a_reply_what_it_predicts_for_the_whole_text() {
    let model = of_family(&Family::named("qwen35 mtp"), None, Speculation::Mtp, &on_cpu());
    let mut text = Family::tokens()[..3].to_vec();
    while text.len() < 22 {
        let logits = vkinfer::internal::prediction_logits(&model, &text).unwrap();
        let last = &logits[logits.len() - 40..];
        text.push((0..40).max_by(|&a, &b| last[a as usize].total_cmp(&last[b as usize])).unwrap());
    }
    let (script, mut request) = (text[3..].to_vec(), request(text[..3].to_vec(), 19, 0.0));
    request.options.rule =
        Some(vkinfer::LogitsRule::new(move |reply, logits| logits[script[reply.len()] as usize] = 1e6));
    let (found, stats) = run(&mut eager(&model, 1), &[request]);
    assert_eq!((&found[0][..], stats.drafted, stats.accepted), (&text[3..], 9, 9));
}

#[test]
fn a_drafter_is_planned_with_its_model_and_borrows_what_it_can() {
    let family = Family::named("qwen35 mtp");
    let card = [Altered::card(64 << 20, |it| it.has_batches = true)];
    let model = of_family(&family, None, Speculation::Auto, &options(&card));
    let _engine = eager(&model, 3);
    let planned = &model.plan().devices[0];
    assert_eq!(planned.total_bytes, card[0].allocated.load(std::sync::atomic::Ordering::Relaxed));
    assert!(planned.draft_bytes > 0 && planned.draft_bytes < planned.total_bytes / 2, "{planned:?}");

    // With experts in RAM the block is left out, unless it is asked for.
    let mixture = Family::named("qwen35moe mtp");
    let mut options = options(&cards(&[64 << 20]));
    options.host_expert_layers = usize::MAX;
    let drafts = |speculation| of_family(&mixture, None, speculation, &options).plan().devices[0].draft_bytes > 0;
    assert_eq!([Speculation::Auto, Speculation::Mtp].map(drafts), [false, true]);
}

#[test]
fn what_cannot_draft_is_refused_by_name() {
    let mut options = on_cpu();
    options.speculation = Speculation::Mtp;
    let (llama, mut qwen) = (Family::named("llama"), Family::named("qwen35 mtp"));
    assert_mentions(Model::load(llama.folder.path(), &options).unwrap_err(), &["config.json", "no prediction block"]);
    let whole = qwen.convert();
    let streamed = || Source::stream(std::io::Cursor::new(whole.bytes()));
    assert_mentions(Model::load(streamed(), &options).unwrap_err(), &["from a stream"]);
    options.speculation = Speculation::Auto;
    Model::load(streamed(), &options).unwrap();

    let tiny = || ModelFile::open(Source::memory(Tiny::usual().gguf().bytes())).unwrap();
    assert_mentions(tiny().set_draft(llama.folder.path()).unwrap_err(), &["another vocabulary"]);
    let respelt = Tiny::usual().gguf().with_token(299, "other", 1);
    assert_mentions(tiny().set_draft(Source::memory(respelt.bytes())).unwrap_err(), &["another vocabulary"]);
    assert_mentions(tiny().set_draft(Source::memory(apart(&whole)[0].bytes())).unwrap_err(), &["for another model"]);
}

#[test]
fn tokens_that_a_grammar_forces_take_no_pass_and_change_no_draw() {
    let mut options = options(&[Arc::new(CpuBackend::reference())]);
    options.context = Some(400);
    for speculation in [Speculation::None, Speculation::Auto] {
        options.speculation = speculation;
        let model = Model::load(Source::memory(Tiny::usual().gguf().bytes()), &options).unwrap();
        let mut generate = GenerateOptions::default();
        generate.sampling = Sampling::default();
        (generate.sampling.temperature, generate.sampling.seed) = (1.5, Some(3));
        let pattern = Constraint::Regex("[a-z]{3}#123456789#[a-z]{3}#resident#[0-9]{3}".into());
        generate.grammar = Some(Grammar::new(&pattern, model.tokenizer().unwrap()).unwrap());

        let mut session = model.session().unwrap();
        let mut plain = session.generate(&[END], &generate).unwrap();
        plain.by_ref().for_each(|piece| _ = piece.unwrap());
        let (found, stats) = run(&mut eager(&model, 4), &[Request::new(vec![END], generate)]);
        assert_eq!(found[0], [plain.tokens(), &[END]].concat());
        assert!(stats.tokens >= stats.passes + stats.accepted + 11, "{stats:?}");
    }
}

/// It says the alphabet for ever.
fn parrot() -> Gguf {
    scripted(&[&letters("ABCDEFGHIJKLMNOPQRSTUVWXYZA")])
}

#[test]
fn the_command_line_drafts_by_default_and_says_how_well() {
    let desk = Desk::new();
    desk.write("parrot.gguf", parrot().bytes());
    desk.write("message.txt", "Hello");
    let run = |flags: &str| desk.run(&format!("run -m parrot.gguf --backend cpu --temp 0 -n 150 -p Hi -v {flags}"), 0);
    let plain = run("--spec-type none");
    assert_mentions(&plain.err, &["1.00 tokens a pass, none drafted"]);
    for flags in ["--seed 1", "--spec-type ngram-mod --draft-max 4 --draft-p-min 0.5", "-md parrot.gguf -ngld 99"] {
        let drafted = run(flags);
        assert_eq!(drafted.out, plain.out);
        assert_mentions(&drafted.err, &["100% of"]);
    }
    let report: Json = serde_json::from_str(
        &desk.run("bench -m parrot.gguf --backend cpu --reply-to message.txt -n 150 -r 1 --json", 0).out,
    )
    .unwrap();
    assert!(report["tokens_a_pass"].as_f64().unwrap() > 1.0 && report["acceptance"] == 1.0, "{report}");
    assert_mentions(
        desk.run("run -m parrot.gguf --backend cpu -p Hi --spec-type draft-mtp", 1).err,
        &["parrot.gguf", "--spec-type"],
    );
    assert_mentions(desk.run("bench -m parrot.gguf --backend cpu --spec-type ngram", 2).err, &["--reply-to"]);
}

#[test]
fn a_block_beside_the_model_is_found_and_one_for_another_model_is_passed_over() {
    let desk = Desk::new();
    let [block, model] = apart(&Family::named("qwen35 mtp").convert());
    desk.write("model.gguf", model.bytes());
    desk.write("mtp-model.gguf", apart(&Family::named("glm4moe mtp").convert())[0].bytes());
    let plan = || desk.run("plan -m model.gguf --backend cpu", 0).out;
    assert!(!plan().contains("that drafts"));
    desk.write("mtp-Q8_0.gguf", block.bytes());
    assert_mentions(plan(), &["for the model that drafts"]);
}

#[test]
fn the_server_counts_drafts() {
    let served = Served::on_cpu(&puppet(), "-c 512");
    let body = json!({"messages": [{"role": "user", "content": "Count"}], "max_tokens": 100, "temperature": 0});
    let answer = served.post("/v1/chat/completions", &body).json();
    assert_eq!(answer["choices"][0]["message"]["content"], " one, two,".repeat(50).trim_start());
    let [passes, accepted] = ["reply_passes_total", "accepted_tokens_total"].map(|name| served.metric(name));
    assert!(accepted > 0.0 && passes + accepted == 100.0 && served.metric("drafted_tokens_total") == accepted);
}
