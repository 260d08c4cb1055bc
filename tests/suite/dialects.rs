//! Tool calls in each family's way of writing them. The templates here are ours, and give the families' formats.

use fastrand::Rng;
use serde_json::{Map, Value as Json, json};
use vkinfer::{
    ChatOptions, ControlTokens, Decoder, Devices, GenerateOptions, LogitsRule, Message, Model, ReplyParser, ReplyPart,
    Source, StopReason, Tokenizer, Tool, ToolCall, ToolChoice,
};

use crate::support::{
    on_cpu,
    puppet::slim,
    scripted::{ADDED, CONTROL, END, letters},
    tiny::Tiny,
};

const FIRST_MARKER: u32 = 280;

struct Family {
    name: &'static str,
    /// Those with a bar or a square bracket become control tokens, and the others added ones.
    markers: &'static str,
    /// Writes the reply `m`. In a call, `f` is its function.
    turn: String,
    /// Whether a reply can have text beside its calls.
    has_text: bool,
    most_calls: usize,
    /// Whether a grammar asks for just this form.
    is_canonical: bool,
}

fn family(name: &'static str, markers: &'static str, turn: &str) -> Family {
    let pieces = [
        ("THINK;", "{% if m.reasoning_content %}<think>{{ '\n' ~ m.reasoning_content }}\n</think>\n\n{% endif %}"),
        ("CALLS;", "{% for call in m.tool_calls %}{% set f = call.function %}"),
        ("ARGUMENTS;", "{% for k, v in f.arguments.items() %}"),
        ("END;", "{% endfor %}"),
        ("COMMA;", "{{ '' if loop.last else ', ' }}"),
        ("VALUE;", "{{ v if v is string else v | tojson }}"),
        ("JSON;", "{{ f.arguments | tojson }}"),
        ("NAME;", "{{ f.name }}"),
        ("TEXT;", "{{ m.content }}"),
        ("NL;", "{{ '\n' }}"),
    ];
    let turn = pieces.iter().fold(turn.to_owned(), |turn, (name, code)| turn.replace(name, code));
    Family { name, markers, turn, has_text: true, most_calls: 3, is_canonical: true }
}

fn families() -> Vec<Family> {
    let single = |family| Family { has_text: false, most_calls: 1, ..family };
    let other_form = |family| Family { is_canonical: false, ..family };
    let harmony = "<|start|> <|channel|> <|message|> <|end|> <|constrain|> <|return|> <|call|>";
    let analysis = "{% if m.reasoning_content %}<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|>\
                    <|start|>assistant{% endif %}";
    let deepseek =
        "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>";
    vec![
        family(
            "Hermes",
            "<think> </think> <tool_call> </tool_call>",
            r#"THINK;TEXT;CALLS;NL;<tool_call>NL;{"name": "NAME;", "arguments": JSON;}NL;</tool_call>END;"#,
        ),
        family(
            "Qwen XML",
            "</think> <tool_call> </tool_call> </parameter>",
            "THINK;TEXT;CALLS;NL;<tool_call>\n<function=NAME;>NL;ARGUMENTS;<parameter={{ k }}>\nVALUE;\n</parameter>\n\
             END;</function>\n</tool_call>END;",
        ),
        family(
            "Gemma 4",
            "<|channel> <channel|> <|tool_call> <tool_call|> <|\"|>",
            r#"{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}{% for k, x in
             v | dictsort %}{{ k }}:{{ show(x) }}{{ '' if loop.last else ',' }}END;}{% elif v is sequence %}[{{ v | map(
             'tojson') | join(',') }}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}{% if m.reasoning_content
             %}<|channel>thoughtNL;{{ m.reasoning_content }}NL;<channel|>{% endif %}TEXT;CALLS;<|tool_call>call:NAME;{{
             show(f.arguments) }}<tool_call|>END;"#,
        ),
        single(family(
            "Harmony, as the model writes it",
            harmony,
            &format!("{analysis}CALLS;<|channel|>commentary to=functions.NAME; <|constrain|>json<|message|>JSON;END;"),
        )),
        other_form(single(family(
            "Harmony, as its template writes it",
            harmony,
            &format!("{analysis}CALLS; to=functions.NAME;<|channel|>commentary json<|message|>JSON;END;"),
        ))),
        single(family(
            "Muse",
            "<|start|> <|message|> <|eom|> </atem:parameter>",
            "{% if m.reasoning_content %} to=self<|message|>{{ m.reasoning_content }}<|eom|><|start|>assistant\
             {% endif %}CALLS; to=NAME;<|message|><atem:function_calls>\n<atem:invoke name=\"NAME;\">NL;ARGUMENTS;\
             <atem:parameter name=\"{{ k }}\">VALUE;</atem:parameter>\nEND;</atem:invoke>\n</atem:function_calls>END;",
        )),
        single(family(
            "Llama 3",
            "<|python_tag|>",
            r#"{# <|start_header_id|>ipython #}CALLS;{"name": "NAME;", "parameters": JSON;}END;"#,
        )),
        family(
            "Mistral",
            "[THINK] [/THINK] [TOOL_CALLS] [ARGS]",
            "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}TEXT;\
             CALLS;[TOOL_CALLS]NAME;[ARGS]JSON;END;",
        ),
        other_form(family(
            "Mistral with ids",
            "[TOOL_CALLS] [CALL_ID] [ARGS]",
            "TEXT;CALLS;[TOOL_CALLS]NAME;[CALL_ID]{{ call.id }}[ARGS]JSON;END;",
        )),
        other_form(family(
            "Mistral Nemo",
            "[TOOL_CALLS]",
            r#"TEXT;[TOOL_CALLS][CALLS;{"name": "NAME;", "arguments": JSON;, "id": "{{ call.id }}"}COMMA;END;]"#,
        )),
        family(
            "GLM 4.5",
            "</think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
            "THINK;TEXT;CALLS;NL;<tool_call>NAME;NL;ARGUMENTS;<arg_key>{{ k }}</arg_key>\n<arg_value>VALUE;\
             </arg_value>\nEND;</tool_call>END;",
        ),
        family(
            "GLM 4.7",
            "</think> <tool_call> </tool_call> </arg_value>",
            "THINK;TEXT;CALLS;<tool_call>NAME;ARGUMENTS;<arg_key>{{ k }}</arg_key><arg_value>VALUE;</arg_value>END;\
             </tool_call>END;",
        ),
        family(
            "DeepSeek V3",
            deepseek,
            "TEXT;<｜tool▁calls▁begin｜>CALLS;<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME;\n```json\nJSON;\n```\
             <｜tool▁call▁end｜>{{ '' if loop.last else '\n' }}END;<｜tool▁calls▁end｜>",
        ),
        family(
            "DeepSeek V3.1",
            deepseek,
            "TEXT;<｜tool▁calls▁begin｜>CALLS;<｜tool▁call▁begin｜>NAME;<｜tool▁sep｜>JSON;<｜tool▁call▁end｜>END;\
             <｜tool▁calls▁end｜>",
        ),
        family(
            "DeepSeek V3.2",
            "</think> ｜DSML｜ </",
            "THINK;TEXT;\n\n<｜DSML｜function_calls>\nCALLS;<｜DSML｜invoke name=\"NAME;\">\nARGUMENTS;<｜DSML｜parameter \
             name=\"{{ k }}\" string=\"{{ (v is string) | tojson }}\">VALUE;</｜DSML｜parameter>\nEND;</｜DSML｜invoke>\n\
             END;</｜DSML｜function_calls>",
        ),
        family(
            "Kimi K2",
            "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|> \
             <|tool_calls_section_end|>",
            "THINK;TEXT;<|tool_calls_section_begin|>CALLS;<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>\
             JSON;<|tool_call_end|>END;<|tool_calls_section_end|>",
        ),
        family(
            "MiniMax",
            "</think> <minimax:tool_call> </minimax:tool_call> </parameter>",
            "THINK;TEXT;\n<minimax:tool_call>\nCALLS;<invoke name=\"NAME;\">\nARGUMENTS;<parameter name=\"{{ k }}\">\
             VALUE;</parameter>\nEND;</invoke>\nEND;</minimax:tool_call>",
        ),
        family(
            "LFM2",
            "<|tool_call_start|> <|tool_call_end|>",
            "TEXT;<|tool_call_start|>[CALLS;NAME;(ARGUMENTS;{{ k }}={{ v | tojson }}COMMA;END;)COMMA;END;]\
             <|tool_call_end|>",
        ),
        family(
            "Granite",
            "<|tool_call|>",
            r#"TEXT;<|tool_call|>[CALLS;{"name": "NAME;", "arguments": JSON;}COMMA;END;]"#,
        ),
    ]
}

impl Family {
    fn named(name: &str) -> Self {
        families().into_iter().find(|family| family.name == name).unwrap()
    }

    fn model(&self) -> Model {
        let template = format!(
            "{{% for m in messages if m.role == 'user' %}}{{{{ tools }}}}?{{% endfor %}}<s>\
             {{% for m in messages if m.role == 'assistant' %}}{}{{% endfor %}}",
            self.turn
        );
        let mut gguf = Tiny::usual().gguf().with("tokenizer.chat_template", &*template);
        for (marker, id) in self.markers.split(' ').zip(FIRST_MARKER..) {
            gguf = gguf.with_token(id, marker, if marker.contains(['|', '｜', '[']) { CONTROL } else { ADDED });
        }
        let mut options = on_cpu();
        options.devices = Devices::Cpu;
        options.context = Some(4096);
        Model::load(Source::memory(slim(gguf).bytes()), &options).unwrap()
    }

    fn random_reply(&self, random: &mut Rng) -> Message {
        let prose = |random: &mut Rng| random.choice(["", "Hm.", "a < b,\n\n{so} é [it] is"]).unwrap().to_owned();
        let mut reply = Message::assistant(if self.has_text { prose(random) } else { String::new() });
        reply.reasoning = if self.turn.contains("reasoning_content") { prose(random) } else { String::new() };
        reply.tool_calls = (0..random.usize(1..=self.most_calls)).map(|_| random_call(random)).collect();
        reply
    }
}

fn tools() -> ChatOptions {
    let point = json!({"type": "object", "properties": {"label": {"type": "string"}, "x": {"type": "integer"}},
        "required": ["label", "x"], "additionalProperties": false});
    let write = json!({"type": "object", "$defs": {"point": point}, "required": ["body", "mode"], "properties": {
        "at": {"$ref": "#/$defs/point"},
        "body": {"type": "string"},
        "force": {"type": "boolean"},
        "lines": {"type": "array", "items": {"type": "integer"}},
        "mode": {"enum": ["7", "new"]},
        "size": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    }});
    let mut options = ChatOptions::default();
    options.tools = vec![
        Tool::new("write_file", "Writes.", write),
        Tool::new("write", "Has no parameters.", json!({"type": "object", "properties": {}})),
    ];
    options
}

fn random_call(random: &mut Rng) -> ToolCall {
    const PIECES: [&str; 20] = [
        "a",
        " ",
        "\n",
        "\t",
        "\"",
        "'",
        "\\",
        "é",
        "🦀",
        "{",
        "}",
        "]",
        ")",
        ",",
        "<",
        "12",
        "true",
        "null",
        "</tool_call>",
        "</think>",
    ];
    let text = |random: &mut Rng| String::from_iter((0..random.usize(..6)).map(|_| random.choice(PIECES).unwrap()));
    let arguments = json!({
        "at": {"label": text(random), "x": random.i32(..)},
        "body": text(random),
        "force": random.bool(),
        "lines": Vec::from_iter(0..random.u32(..3)),
        "mode": random.choice(["7", "new"]),
        "size": random.bool().then_some(5),
    });
    let mut arguments = arguments.as_object().unwrap().clone();
    arguments.retain(|key, _| key == "body" || key == "mode" || random.bool());
    match random.u32(..5) {
        0 => ToolCall::new("abcdefghi", "write", Map::new()),
        _ => ToolCall::new("abcdefghi", "write_file", arguments),
    }
}

fn reply_tokens(tokenizer: &Tokenizer, reply: &Message) -> Vec<u32> {
    tokenizer.encode_chat(std::slice::from_ref(reply)).unwrap()[1..].to_vec()
}

/// The message that the parts make up, with the ids that `random_call` gives.
pub fn parse<'a>(mut parser: ReplyParser, pieces: impl IntoIterator<Item = &'a str>) -> Message {
    let mut parts = Vec::from_iter(pieces.into_iter().flat_map(|piece| parser.push(piece)));
    parts.extend(parser.finish());
    let mut message = Message::assistant("");
    for part in parts {
        match part {
            ReplyPart::Reasoning(text) => message.reasoning += &text,
            ReplyPart::Text(text) => message.content += &text,
            ReplyPart::ToolCall(call) => message.tool_calls.push(ToolCall::new("abcdefghi", call.name, call.arguments)),
            other => panic!("{other:?}"),
        }
    }
    message
}

fn cut<'a>(text: &'a str, random: &mut Rng) -> Vec<&'a str> {
    let rarity = random.choice([1, 3, 20, 1000]).unwrap();
    let cuts = text.char_indices().map(|(at, _)| at).filter(|&at| at == 0 || random.u32(..rarity) == 0);
    Vec::from_iter(cuts.chain([text.len()])).windows(2).map(|ends| &text[ends[0]..ends[1]]).collect()
}

fn markup(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    let mut decoder = Decoder::new(ControlTokens::Markup);
    String::from_iter(tokens.iter().map(|&token| decoder.push(token, tokenizer))) + &decoder.finish()
}

#[test]
fn random_calls_come_back_wherever_their_text_is_cut() {
    for family in families() {
        let model = family.model();
        let tokenizer = model.tokenizer().unwrap();
        let prompt = tokenizer.prepare_chat(&[Message::user("hi")], &tools()).unwrap();
        let mut random = Rng::with_seed(1);
        for _ in 0..150 {
            let reply = family.random_reply(&mut random);
            let text = markup(tokenizer, &reply_tokens(tokenizer, &reply));
            assert_eq!(parse(prompt.parser(), cut(&text, &mut random)), reply, "{}: {text}", family.name);

            // Cut short, it gives the same however it arrives, and no call with only some of its arguments.
            let end = random.choice(Vec::from_iter(text.char_indices())).unwrap().0;
            let partial = parse(prompt.parser(), cut(&text[..end], &mut random));
            assert_eq!(partial, parse(prompt.parser(), [&text[..end]]), "{}: {}", family.name, &text[..end]);
            assert!(reply.tool_calls.starts_with(&partial.tool_calls), "{}: {}", family.name, &text[..end]);
        }
    }
}

fn generate(model: &Model, choice: ToolChoice, rule: LogitsRule, seed: u64) -> (Vec<u32>, Message) {
    let mut chat = tools();
    chat.tool_choice = choice;
    let prompt = model.tokenizer().unwrap().prepare_chat(&[Message::user("hi")], &chat).unwrap();
    let mut options = GenerateOptions::default().for_chat(&prompt);
    options.rule = Some(rule);
    options.sampling.seed = Some(seed);
    options.sampling.min_p = 0.0;
    options.sampling.top_k = 0;
    let mut session = model.session().unwrap();
    // The rule decides, so the prompt need not be computed.
    let mut generation = session.generate(&[END], &options).unwrap();
    let text: String = generation.by_ref().map(Result::unwrap).collect();
    assert_eq!(generation.stop_reason(), Some(StopReason::EndOfText), "{text}");
    (generation.tokens().to_vec(), parse(prompt.parser(), [&*text]))
}

#[test]
fn a_grammar_allows_the_calls_that_a_template_writes() {
    for family in families().into_iter().filter(|family| family.is_canonical) {
        let model = family.model();
        let mut random = Rng::with_seed(2);
        for _ in 0..2 {
            let mut reply = family.random_reply(&mut random);
            reply.content.clear();
            let wanted = reply_tokens(model.tokenizer().unwrap(), &reply);
            let script = wanted.clone();
            let rule = LogitsRule::new(move |done, logits| {
                logits[END as usize] = 500.0;
                logits[*script.get(done.len()).unwrap_or(&END) as usize] = 1000.0;
                assert!(script.starts_with(done), "{}: token {} was refused", family.name, done.len());
            });
            assert_eq!(generate(&model, ToolChoice::Required, rule, 1), (wanted, reply), "{}", family.name);
        }
    }
}

#[test]
fn a_model_that_writes_at_random_still_makes_the_call_that_is_required() {
    for family in families() {
        let model = family.model();
        let markers = (FIRST_MARKER..).take(family.markers.split(' ').count());
        let closers = Vec::from_iter(markers.chain(letters("\"]}),<")).chain([END]));
        let rule = LogitsRule::new(move |_, logits| {
            logits.fill(0.0);
            closers.iter().for_each(|&token| logits[token as usize] = 3.0);
        });
        for seed in 0..2 {
            let (_, reply) = generate(&model, ToolChoice::Named("write_file".into()), rule.clone(), seed);
            let [call] = &reply.tool_calls[..] else { panic!("{}: {reply:?}", family.name) };
            let arguments = Json::Object(call.arguments.clone());
            let is_typed = arguments["body"].is_string()
                && ["7", "new"].contains(&arguments["mode"].as_str().unwrap_or_default())
                && arguments.get("force").is_none_or(Json::is_boolean)
                && arguments.get("lines").is_none_or(Json::is_array)
                && arguments.get("at").is_none_or(|at| at["label"].is_string() && at["x"].is_number());
            assert!(call.name == "write_file" && is_typed && reply.content.is_empty(), "{}: {reply:?}", family.name);
        }
    }
}

#[test]
fn sloppy_calls_are_read_and_broken_ones_come_back_as_text() {
    let qwen = "<tool_call><function=write_file><parameter=size>5</parameter><parameter=body>5</parameter></function>";
    let typed = json!([{"size": 5, "body": "5"}]);
    let long = "x".repeat(5000);
    let cases = [
        ("Qwen XML", format!("<think>Hm {qwen}</tool_call></think>"), "Hm", "", typed.clone()),
        ("Qwen XML", format!("Now:{qwen}"), "", "Now:", typed.clone()),
        (
            "Qwen XML",
            "<tool_call>\n<function=write_file>\n<parameter=body>\na</parameter> b\n</parameter>\n<parameter=force>\n\
             True\n</parameter>\n</function>\n</tool_call> Done."
                .into(),
            "",
            "Done.",
            json!([{"body": "a</parameter> b", "force": true}]),
        ),
        ("Hermes", r#"<tool_call>{"arguments": {"size": "5", "body": 5}, "name": "write_file"}"#.into(), "", "", typed),
        (
            "Hermes",
            format!("<tool_call>{{\"name\": \"write_file\", \"arguments\": {{\"body\": \"{long}\n\\ud83e\\udd80\"}}}}"),
            "",
            "",
            json!([{"body": format!("{long}\n🦀")}]),
        ),
        (
            "LFM2",
            "<|tool_call_start|>[write_file(body='it's', size=None)]<|tool_call_end|>".into(),
            "",
            "",
            json!([{"body": "it's", "size": null}]),
        ),
        ("Llama 3", r#"<|python_tag|>{"name": "write", "parameters": {}}"#.into(), "", "", json!([{}])),
        ("Hermes", "<think>Write <tool_call> now</think>Yes".into(), "Write <tool_call> now", "Yes", json!([])),
        (
            "Harmony, as the model writes it",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes".into(),
            "Hm",
            "Yes",
            json!([]),
        ),
    ];
    let broken = [
        ("Hermes", r#"A <tool_call>{"name": "write", "arguments": {]}</tool_call> B"#),
        ("Hermes", "Use <think> tags.\n"),
        ("Hermes", &format!("<tool_call>{}", "[".repeat(10_000))),
        ("Qwen XML", "<tool_call>\n<function=write_file>\n<parameter=body>\nhalf"),
        ("Llama 3", r#"{"name": "Ada", "born": 1815}"#),
        ("Harmony, as the model writes it", "today, no header"),
    ];
    let broken = broken.map(|(family, text)| (family, text.to_owned(), "", text, json!([])));
    for (family, text, reasoning, content, arguments) in cases.into_iter().chain(broken) {
        let model = Family::named(family).model();
        let prompt = model.tokenizer().unwrap().prepare_chat(&[Message::user("hi")], &tools()).unwrap();
        for seed in 0..8 {
            let found = parse(prompt.parser(), cut(&text, &mut Rng::with_seed(seed)));
            let calls = Json::from_iter(found.tool_calls.into_iter().map(|call| call.arguments));
            assert_eq!((&*found.reasoning, &*found.content, &calls), (reasoning, content, &arguments), "{text}");
        }
    }
}
