//! A model that answers a conversation as an assistant would, for the tests of chats and of the server.
//!
//! Its template ends the prompt with one of a few cues, and each cue starts a script.

use super::{
    gguf::{Gguf, Value},
    scripted::{ADDED, CONTROL, END, scripted},
};

const FIRST_PIECE: u32 = 270;

/// In the manner of Qwen: it opens the reasoning, drops that of earlier turns, and refuses a late system message.
pub const TEMPLATE: &str = r#"
{%- if tools %}<|turn|>tools {{ tools | tojson }}</s>{% endif %}
{%- set asked = namespace(last=0) %}
{%- for message in messages %}{% if message.role == 'user' %}{% set asked.last = loop.index0 %}{% endif %}{% endfor %}
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}{{ raise_exception('System messages come first.') }}{% endif -%}
    <|turn|>{{ message.role ~ '\n' }}
    {%- if message.reasoning_content and loop.index0 > asked.last %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
    </s>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>{{ 'assistant\n' }}
    {%- if 'Count' in messages[-1].content %}<|count|>
    {%- elif messages[-1].role == 'tool' %}{{ '<|report|>' if 'sunny' in messages[-1].content else '<|plain|>' }}
    {%- elif tools %}<|call|>
    {%- elif enable_thinking is false %}<|plain|>
    {%- else %}<think>
    {%- endif %}
{%- endif %}"#;

const SCRIPTS: [&[&str]; 5] = [
    &["<think>", "A greeting", " is due.", "</think>", "\n\nHello", " there, wörld", "!!"],
    &["<|plain|>", "Plain", " answer."],
    &[
        "<|call|>",
        "<think>I need",
        " the weather.</th",
        "ink>",
        "Let me look.<tool_",
        "call>\n{\"name\": \"get_",
        "weather\", \"arguments\": {\"city\": \"Os",
        "lo\", \"days\": \"2\"}}\n</tool_call>",
    ],
    &["<|report|>", "It is", " fine in Oslo."],
    // A piece that comes twice closes a loop, so this never ends.
    &["<|count|>", " one,", " two,", " one,"],
];

pub fn puppet() -> Gguf {
    let mut pieces = vec!["<|turn|>"];
    let mut script = Vec::new();
    for said in SCRIPTS {
        for piece in said {
            pieces.extend((!pieces.contains(piece)).then_some(piece));
            script.push(FIRST_PIECE + pieces.iter().position(|it| it == piece).unwrap() as u32);
        }
        script.extend((said[0] != "<|count|>").then_some(END));
    }
    let kind = |piece: &str| if piece.starts_with("<|") { CONTROL } else { ADDED };
    let gguf = pieces
        .iter()
        .zip(FIRST_PIECE..)
        .fold(scripted(&[&script]), |it, (piece, id)| it.with_token(id, piece, kind(piece)));
    slim(gguf).with("tokenizer.chat_template", TEMPLATE)
}

/// With one layer, for speed, and with no merge that leads to a token whose spelling a test may change.
pub fn slim(mut gguf: Gguf) -> Gguf {
    gguf.tensors.retain(|tensor| !tensor.name.starts_with("blk.") || tensor.name.starts_with("blk.0."));
    gguf.with("llama.block_count", Value::U32(1)).with("tokenizer.ggml.merges", Value::List(vec!["a a".into()]))
}
