//! Replies that are held to a form: by a grammar, a bias, or the caller's rule.

use serde_json::{Value as Json, json};
use vkinfer::{
    Constraint, EngineOptions, Event, GenerateOptions, Grammar, LogitsRule, Model, Request, Source, StopReason,
};

use crate::{
    command_line::Desk,
    support::{
        assert_mentions, on_cpu,
        scripted::{END, letters, scripted},
        tiny::Tiny,
    },
};

/// Its weights are random, so left alone it writes noise.
fn noisy_model() -> Model {
    let mut options = on_cpu();
    options.devices = vkinfer::Devices::Cpu;
    options.context = Some(512);
    options.parallel = 4;
    Model::load(Source::memory(Tiny::usual().gguf().bytes()), &options).unwrap()
}

fn hot(grammar: Option<Grammar>, seed: u64) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    options.sampling.temperature = 1.5;
    options.sampling.seed = Some(seed);
    options.max_tokens = Some(120);
    options.grammar = grammar;
    options
}

fn reply(model: &Model, options: &GenerateOptions) -> vkinfer::Result<String> {
    model.session()?.generate(&[END], options)?.collect()
}

fn is_person(text: &str) -> bool {
    serde_json::from_str::<Json>(text).is_ok_and(|it| {
        let has_name = it["name"].as_str().is_some_and(|name| name.chars().count() <= 5);
        has_name && it["age"].as_u64().is_some_and(|age| age <= 120) && it.as_object().unwrap().len() == 2
    })
}

fn person() -> Json {
    let properties = json!({"name": {"type": "string", "maxLength": 5}, "age": {"$ref": "#/$defs/age"}});
    json!({"type": "object", "properties": properties, "required": ["name", "age"], "additionalProperties": false,
        "$defs": {"age": {"type": "integer", "minimum": 0, "maximum": 120}}})
}

#[test]
fn noise_keeps_to_a_schema_a_regular_expression_and_a_grammar() {
    let model = noisy_model();
    let is_path =
        |text: &str| text.len() == 5 && text.split_once('/').is_some_and(|(a, b)| a == "é" && b.parse::<u8>().is_ok());
    let is_nested = |text: &str| text.split_once('x').is_some_and(|(a, b)| !a.is_empty() && a.replace('(', ")") == b);
    let cases = [
        (Constraint::JsonSchema(person()), is_person as fn(&str) -> bool),
        (Constraint::Regex("é/[0-9]{2}".into()), is_path),
        (
            Constraint::Lark("start: \"(\" inner \")\"\ninner: \"x\" | \"(x)\" | \"((x))\" // A comment".into()),
            is_nested,
        ),
    ];
    for (constraint, has_form) in cases {
        let grammar = Grammar::new(&constraint, model.tokenizer().unwrap()).unwrap();
        for seed in 0..5 {
            let text = reply(&model, &hot(Some(grammar.clone()), seed)).unwrap();
            assert!(has_form(&text), "{constraint:?}: {text}");
        }
        assert!(!has_form(&reply(&model, &hot(None, 0)).unwrap()));
    }
}

#[test]
fn in_one_batch_each_request_keeps_to_its_own_grammar_and_fails_alone() {
    let model = noisy_model();
    let grammar = |constraint| Some(Grammar::new(&constraint, model.tokenizer().unwrap()).unwrap());
    let mut impossible = hot(grammar(Constraint::Regex("x".into())), 1);
    impossible.sampling.logit_bias = vec![(letters("x")[0], f32::NEG_INFINITY)];
    let all = [
        hot(grammar(Constraint::JsonSchema(person())), 1),
        hot(grammar(Constraint::Regex("z{9}".into())), 1),
        impossible,
    ];
    let mut engine = model.engine(&EngineOptions::default()).unwrap();
    let ids = all.map(|options| engine.add(Request::new(vec![END], options)).unwrap());
    let mut texts = [const { String::new() }; 3];
    while !engine.is_idle() {
        for event in engine.step().unwrap() {
            let whole = &mut texts[ids.iter().position(|&id| id == event.request()).unwrap()];
            match event {
                Event::Token { text, .. } => *whole += &text,
                Event::Finished { error: Some(error), .. } => *whole += &error.to_string(),
                Event::Finished { reason, .. } => assert_eq!(reason, StopReason::EndOfText),
                _ => {}
            }
        }
    }
    assert!(is_person(&texts[0]) && texts[1] == "zzzzzzzzz" && texts[2].contains("leave no token"), "{texts:?}");
}

#[test]
fn a_constraint_that_cannot_be_used_says_why() {
    let model = noisy_model();
    for (constraint, expected) in [
        (Constraint::JsonSchema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (Constraint::JsonSchema(json!({"type": "sting"})), "sting"),
        (Constraint::JsonSchema(json!({"$ref": "#/nowhere"})), "nowhere"),
        (Constraint::JsonSchema(json!([])), "must be an object"),
        (Constraint::JsonSchema(json!({"const": "x".repeat(1 << 20)})), "limit of 1"),
        (Constraint::Regex("(".into()), "unclosed"),
        (Constraint::Lark("start: missing".into()), "missing"),
        (Constraint::Lark("root ::= \"a\"".into()), "GBNF"),
    ] {
        assert_mentions(Grammar::new(&constraint, model.tokenizer().unwrap()).unwrap_err(), &[expected]);
    }
}

#[test]
fn a_bias_and_a_rule_change_the_draw_and_the_end_can_be_ignored() {
    let model = Model::load(Source::memory(scripted(&[&letters("abc"), &[END]]).bytes()), &on_cpu()).unwrap();
    let with = |change: &dyn Fn(&mut GenerateOptions)| {
        let mut options = GenerateOptions::default();
        options.max_tokens = Some(6);
        change(&mut options);
        reply(&model, &options)
    };
    let c = letters("c")[0];
    assert_eq!(with(&|it| it.sampling.logit_bias = vec![(c, 1000.0)]).unwrap(), "cccccc");
    assert_eq!(with(&|it| it.ignore_end = true).unwrap(), "abcab");
    let rule =
        LogitsRule::new(move |reply, logits| logits[c as usize] += if reply.len() == 1 { f32::INFINITY } else { 0.0 });
    assert_eq!(with(&|it| it.rule = Some(rule.clone())).unwrap(), "ac");
    assert_mentions(with(&|it| it.sampling.logit_bias = vec![(301, 1.0)]).unwrap_err(), &["token 301"]);
    assert_mentions(with(&|it| it.sampling.logit_bias = vec![(1, f32::NAN)]).unwrap_err(), &["logit bias"]);
}

#[test]
fn the_command_line_takes_a_schema_as_any_editor_saves_it() {
    let desk = Desk::new();
    let saved = format!("\u{feff}{:#}", person()).replace('\n', "\r\n");
    desk.write("schema.json", Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes)));
    let run = |flags: &str, code| desk.run(&format!("run -m tiny.gguf --backend cpu -p hi --seed 1 {flags}"), code);
    let by_flag = run(&format!("--json-schema {}", person()), 0).out;
    assert!(is_person(&by_flag), "{by_flag}");
    assert_eq!(run("-jf schema.json", 0).out, by_flag);
    assert_eq!(run("--raw --regex z{3}", 0).out, "zzz\n");
    assert_eq!(run("-n 3 -l 2+1000", 0).out, "!!!\n");
    assert_mentions(run("-jf schema.json -n 2", 0).err, &["cut short"]);
    assert_mentions(run("--json-schema {", 2).err, &["--json-schema"]);
    assert_mentions(run("--json-schema {} --regex a", 2).err, &["--regex"]);
}
