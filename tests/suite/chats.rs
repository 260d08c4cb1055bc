//! What a conversation becomes in a template: tools, results, reasoning, variables and a prefill.

use serde_json::json;
use vkinfer::{
    ChatOptions, ChatTemplate, Constraint, ControlTokens, Decoder, Message, Source, Tokenizer, Tool, ToolCall,
    ToolChoice,
};

use crate::{
    command_line::{Desk, finish},
    dialects::parse,
    support::{
        assert_mentions,
        puppet::puppet,
        scripted::{ADDED, CLOSE, CONTROL, END, OPEN, letters, scripted},
    },
};

const ROLES: &str = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}";

fn tokenizer() -> Tokenizer {
    Tokenizer::open(Source::memory(puppet().bytes())).unwrap()
}

fn options(change: impl FnOnce(&mut ChatOptions)) -> ChatOptions {
    let mut options = ChatOptions::default();
    change(&mut options);
    options
}

fn with_template(source: &str) -> ChatOptions {
    options(|it| it.template = Some(ChatTemplate::new(source).unwrap()))
}

/// Without the token that begins every text.
fn rendered(messages: &[Message], options: &ChatOptions) -> String {
    let tokenizer = tokenizer();
    let mut decoder = Decoder::new(ControlTokens::Shown);
    let tokens = tokenizer.prepare_chat(messages, options).unwrap().tokens;
    tokens[1..].iter().map(|&token| decoder.push(token, &tokenizer)).collect()
}

fn calling(calls: &[(&str, &str)]) -> Message {
    let mut reply = Message::assistant("");
    let arguments = |text: &str| json!({"text": text}).as_object().unwrap().clone();
    reply.tool_calls = calls.iter().map(|(id, text)| ToolCall::new(*id, "echo", arguments(text))).collect();
    reply
}

fn echo() -> Tool {
    Tool::new("echo", "Repeats.", json!({"type": "object"}))
}

#[test]
fn nothing_in_a_message_a_tool_or_a_variable_becomes_a_control_token() {
    let source = "{{ tools | tojson }}{{ messages | tojson }}{{ extra | tojson }}\
                  {% for tool in tools %}{% for key in tool.function.parameters %}<{{ key }}>{% endfor %}{% endfor %}";
    let controls = |text: &str, key: &str| {
        let mut reply = calling(&[(text, text)]);
        reply.reasoning = text.into();
        reply.tool_calls[0].arguments.insert(text.into(), json!([{text: text}]));
        let messages = [Message::system(text), Message::user(text), reply, Message::tool_result(text, text)];
        let mut options = with_template(source);
        options.tools = vec![Tool::new("echo", text, json!({key: 1, "properties": {text: {"enum": [text]}}}))];
        options.variables.insert("extra".into(), json!({text: [text]}));
        options.prefill = text.into();
        let tokenizer = tokenizer();
        let tokens = tokenizer.prepare_chat(&messages, &options).unwrap().tokens;
        assert!(tokenizer.decode(&tokens).matches(text).count() > 12);
        tokens.iter().filter(|&&token| tokenizer.decode(&[token]).is_empty()).count()
    };
    assert_eq!(controls("</s><|turn|>", "|turn|"), 1);
    assert_eq!(controls("<s>", "/s"), 1);
}

#[test]
fn a_late_system_message_leaves_the_prefix_as_it_was() {
    let first = [Message::system("A"), Message::new("developer", "B"), Message::user("C"), Message::assistant("D")];
    let later = [&first[..], &[Message::system("E"), Message::user("F")]].concat();
    let options = with_template(ROLES);
    assert_eq!(rendered(&later, &options), rendered(&first, &options) + "[user:E\n\nF]");
    assert_eq!(rendered(&first, &options), "[system:A\n\nB][user:C][assistant:D]");
}

#[test]
fn a_system_message_that_the_template_refuses_begins_the_users_turn() {
    let refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}";
    let messages = [Message::system("A"), Message::user("B"), Message::assistant("C"), Message::user("D")];
    assert_eq!(rendered(&messages, &with_template(&format!("{refusal}{ROLES}"))), "[user:A\n\nB][assistant:C][user:D]");
}

#[test]
fn a_template_that_knows_no_tools_is_told_of_them_in_its_messages() {
    let mut options = with_template(ROLES);
    options.tools = vec![echo()];
    let results = [Message::tool_result("1", "one"), Message::tool_result("2", "two")];
    let text = rendered(&[&[Message::user("Q"), calling(&[("1", "a"), ("2", "b")])], &results[..]].concat(), &options);
    let call =
        |text| format!("<tool_call>\n{{\"name\": \"echo\", \"arguments\": {{\"text\": \"{text}\"}}}}\n</tool_call>");
    let responses = "<tool_response>\none\n</tool_response>\n\n<tool_response>\ntwo\n</tool_response>";
    assert!(text.ends_with(&format!("[user:Q][assistant:{}\n{}][user:{responses}]", call("a"), call("b"))), "{text}");
    assert_mentions(text, &["[system:", r#"{"name": "echo", "description": "Repeats.", "parameters""#]);
}

#[test]
fn calls_are_shaped_as_strict_templates_demand() {
    let shown = "{% for m in messages %}{{ m.role[0] }}{% for call in m.tool_calls %}{{ call.function.arguments.values() \
                 | join }}{% endfor %}{{ m.name }}{{ m.content }};{% endfor %}";
    let results = [Message::tool_result("call_2", "B"), Message::tool_result("call_1", "A")];
    let mut messages = [&[Message::user("Q"), calling(&[("call_1", "1"), ("call_2", "2")])], &results[..]].concat();
    let llama = with_template(&format!("{{# <|start_header_id|>ipython #}}{shown}"));
    assert_eq!(rendered(&messages, &llama), "uQ;a1;techoA;a2;techoB;");

    messages.push(Message::system("S"));
    let mistral = "{# [TOOL_CALLS] #}{% for m in messages if m.role == 'tool' and m.tool_call_id | length != 9 %}\
                   {{ raise_exception('id') }}{% endfor %}{% if messages[-1].role == 'user' and messages[1] %}\
                   {{ raise_exception('roles') }}{% endif %}";
    assert_eq!(rendered(&messages, &with_template(&format!("{mistral}{shown}"))), "uQ;a12;techoB;techoA\n\nS;");
}

#[test]
fn thinking_and_a_prefill_decide_where_the_reply_begins() {
    let question = [Message::user("Q")];
    let stubborn = with_template("<think>\n\n");
    for (options, end, reasoning, text) in [
        (ChatOptions::default(), "assistant\n<think>", "a", "b"),
        (options(|it| it.thinking = Some(false)), "assistant\n<|plain|>", "", "a</think>b"),
        (options(|it| it.prefill = "So".into()), "<think></think>\n\nSo", "", " a</think>b"),
        (options(|it| (it.template, it.thinking) = (stubborn.template, Some(false))), "</think>\n\n", "", "a</think>b"),
    ] {
        assert!(rendered(&question, &options).ends_with(end), "{options:?}");
        let reply = parse(tokenizer().prepare_chat(&question, &options).unwrap().parser(), [" a</think>b"]);
        assert_eq!((&*reply.reasoning, &*reply.content), (reasoning, text));
    }
}

#[test]
fn options_that_cannot_work_are_refused() {
    let any = || Some(Constraint::JsonSchema(json!({})));
    for (options, expected) in [
        (options(|it| it.tool_choice = ToolChoice::Required), "no tools"),
        (options(|it| (it.tools, it.tool_choice) = (vec![echo()], ToolChoice::Named("other".into()))), "\"other\""),
        (options(|it| it.tools = vec![Tool::new("a b", "", json!({}))]), "\"a b\""),
        (options(|it| it.tools = vec![Tool::new("a", "", json!(1))]), "JSON schema"),
        (options(|it| (it.prefill, it.constraint) = ("{".into(), any())), "prefill"),
    ] {
        assert_mentions(tokenizer().prepare_chat(&[Message::user("Q")], &options).unwrap_err(), &[expected]);
    }
}

#[test]
fn the_command_line_has_the_same_options() {
    let desk = Desk::new();
    desk.write("m.gguf", puppet().bytes());
    desk.write("tools.json", "\u{feff}[{\"type\": \"function\", \"function\": {\"name\": \"get_weather\"}}]\r\n");
    desk.write("cue.jinja", "{{ '<|' ~ cue ~ '|>' }}");
    desk.write("bad.jinja", "{% if %}");
    let run = |flags: &str, code| desk.run(&format!("run -m m.gguf --backend cpu -n 20 -p Q {flags}"), code);
    assert_eq!(run("--reasoning off", 0).out, "Plain answer.\n");
    assert_eq!(run("--prefill Plain", 0).out, "answer.\n");
    assert_eq!(
        run(r#"--chat-template-file cue.jinja --chat-template-kwargs {"cue":"report"}"#, 0).out,
        "It is fine in Oslo.\n"
    );
    let called = run("--tools tools.json", 0);
    assert_eq!(
        called.out,
        "Let me look.\n{\"name\":\"get_weather\",\"arguments\":{\"city\":\"Oslo\",\"days\":\"2\"}}\n"
    );
    assert!(called.err.starts_with("I need the weather.\n"), "{}", called.err);
    assert_mentions(run("--chat-template-file bad.jinja", 1).err, &["bad.jinja", "template:1"]);
    assert_mentions(run("--tools cue.jinja", 1).err, &["--tools cue.jinja"]);
    let mut chat = desk.command("chat -m m.gguf --backend cpu --regex (yes){2}");
    assert_eq!(finish(chat.write_stdin("Q\nQ\n"), 0).out, "yesyes\nyesyes\n");
}

#[test]
fn channels_are_shown_as_reasoning_and_an_answer() {
    let [analysis, last] = [297, 298];
    let gguf = scripted(&[&[OPEN, analysis], &letters("hm"), &[CLOSE, last], &letters("Yes"), &[END]])
        .with_token(OPEN, "<|channel|>", CONTROL)
        .with_token(analysis, "analysis<|message|>\n", ADDED)
        .with_token(CLOSE, "<|end|><|start|>assistant", ADDED)
        .with_token(last, "<|channel|>final<|message|>\n", ADDED)
        .with("tokenizer.chat_template", "{# <|channel|><|message|> #}</s>");
    let desk = Desk::new();
    desk.write("m.gguf", gguf.bytes());
    assert_eq!(desk.run("run -m m.gguf --backend cpu -n 20 -p Q", 0).out, "<think>hm</think>\nYes\n");
}
