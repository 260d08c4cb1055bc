//! Chat templates, against what `transformers` renders.

use std::{fs, path::Path};

use serde_json::from_value;
use vkinfer::{Message, Tokenizer};

use crate::{
    support::{assert_mentions, gguf::Value},
    tokenizers::{REFERENCES, gguf, open, section},
};

fn with_template(vocabulary: &str, source: &str) -> Tokenizer {
    let gguf = gguf(vocabulary).with("tokenizer.ggml.bos_token_id", Value::U32(1));
    open(gguf.with("tokenizer.ggml.eos_token_id", Value::U32(2)).with("tokenizer.chat_template", source)).unwrap()
}

#[test]
fn they_render_as_in_python_with_any_line_endings() {
    let chats: Vec<Vec<(String, String)>> = from_value(REFERENCES["inputs"]["chats"].clone()).unwrap();
    for (name, texts) in section("templates") {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/text/templates");
        let source = fs::read_to_string(folder.join(name)).unwrap().replace("\r\n", "\n");
        for tokenizer in [with_template("qwen2", &source), with_template("llama", &source.replace('\n', "\r\n"))] {
            for (index, chat) in chats.iter().enumerate() {
                let messages = Vec::from_iter(chat.iter().map(|(role, content)| Message::new(role, content)));
                let found = tokenizer.encode_chat(&messages).unwrap();
                let expected = tokenizer.encode_prompt(texts[index].as_str().unwrap()).unwrap();
                assert_eq!(tokenizer.decode(&found), tokenizer.decode(&expected), "{name}");
                assert_eq!(found, expected, "{name}");
            }
        }
    }
}

/// The expected texts are those of Python's `json.dumps`.
#[test]
fn json_is_written_as_python_writes_it() {
    for (options, expected) in [
        ("", r#"{"b": [1, {}, "a, b: c"], "a": "é🦀\n"}"#),
        ("separators=(',', ':')", r#"{"b":[1,{},"a, b: c"],"a":"é🦀\n"}"#),
        ("ensure_ascii=True, sort_keys=true", r#"{"a": "\u00e9\ud83e\udd80\n", "b": [1, {}, "a, b: c"]}"#),
        ("indent=1", "{\n \"b\": [\n  1,\n  {},\n  \"a, b: c\"\n ],\n \"a\": \"é🦀\\n\"\n}"),
    ] {
        let source = format!(r"{{{{ {{'b': [1, {{}}, 'a, b: c'], 'a': 'é🦀\n'}} | tojson({options}) }}}}");
        let tokenizer = with_template("qwen2", &source);
        assert_eq!(tokenizer.decode(&tokenizer.encode_chat(&[]).unwrap()), expected);
    }
}

#[test]
fn the_first_token_comes_once_whether_or_not_the_template_writes_it() {
    for vocabulary in ["llama", "llama-bpe"] {
        for source in ["{{ bos_token }}<|end|>", "<|end|>"] {
            assert_eq!(with_template(vocabulary, source).encode_chat(&[]).unwrap(), [1, 3]);
        }
    }
    assert_eq!(with_template("qwen2", "<|end|>").encode_chat(&[]).unwrap(), [3]);
}

#[test]
fn one_that_is_missing_wrong_or_unwilling_says_so() {
    assert_mentions(open(gguf("llama")).unwrap().encode_chat(&[]).unwrap_err(), &["no chat template", "plain text"]);
    for (source, expected) in
        [("\n{% if %}", "template:2"), ("\n\n{{ raise_exception('No.') }}", "No. (in template:3)")]
    {
        assert_mentions(with_template("llama", source).encode_chat(&[]).unwrap_err(), &["chat template", expected]);
    }
}

#[test]
fn their_work_and_memory_are_bounded() {
    let repeating =
        |step: &str| format!("{{% set it = namespace(x='a\"') %}}{{% for _ in range(99999) %}}{step}{{% endfor %}}");
    let growing = |value: &str| repeating(&format!("{{% set it.x = {value} %}}"));
    let cases = [
        (repeating("{% for _ in range(99999) %}{% endfor %}"), "limit"),
        (repeating(&"text".repeat(10_000)), "bytes in all"),
        (repeating("{% set x %}{{ it.x }}{{ it.x }}{% endset %}{% set it.x = x %}"), "bytes in one value"),
        (growing("it.x + it.x"), "bytes in one value"),
        (growing("it.x ~ it.x"), "bytes in one value"),
        (growing("it.x | tojson"), "bytes in one value"),
        (growing("it.x | replace('', it.x)"), "bytes in one value"),
        (growing("it.x.replace('', it.x)"), "bytes in one value"),
        (growing("it.x.join(it.x)"), "bytes in one value"),
        (growing("[it.x, it.x]"), "bytes in one value"),
        (growing("[it.x]"), "levels of nesting"),
        (growing("it"), "namespace"),
        ("{{ 'a' * 99999999 }}".into(), "bytes in one value"),
        ("{{ 1 in 10 ** 15 * [0] }}".into(), "bytes in one value"),
        ("{{ 'a' | indent(width=10 ** 12) }}".into(), "bytes in one value"),
        ("{{ '%999999999999s' | format('a') }}".into(), "bytes in one value"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".into(), "recursion limit"),
        (format!("{{{{ x{} }}}}", "+x".repeat(100_000)), "tokens in a tag"),
        (format!("{{% if x %}}{}", "{%elif x%}".repeat(26_000)), "syntax error"),
        ("a".repeat(300_000), "bytes of source"),
    ];
    for (source, expected) in cases {
        // On a busy machine the limit on time can come first.
        let mut errors = (0..5).map(|_| with_template("llama", &source).encode_chat(&[]).unwrap_err().to_string());
        let error = errors.find(|error| error.contains(expected) || !error.contains("seconds"));
        assert_mentions(error.expect("it always ran out of time"), &["chat template", expected]);
    }
}

#[test]
fn a_long_conversation_is_within_the_bounds() {
    let turns = ["user", "assistant"].iter().cycle().take(1001);
    let messages = Vec::from_iter(turns.map(|role| Message::new(*role, "word ".repeat(100))));
    let tokenizer = with_template("qwen2", include_str!("../data/text/templates/thinking.jinja"));
    assert_eq!(tokenizer.decode(&tokenizer.encode_chat(&messages).unwrap()).matches("word").count(), 100_100);
}

#[test]
fn metering_changes_no_result() {
    // By Jinja2.
    for (source, expected) in [
        ("{{ 2 + 3 * 4 - -1 }} {{ 7 // 2 * 3 % 4 }} {{ 2 * 3 ** 2 }} {{ 1 ~ 2 * 2 }} {{ 1e-1 + 1 }}", "15 1 18 14 1.1"),
        ("{{ 'a' + 'b' | upper * 2 if 1 is not in [2] and not 0 else 'c' }}", "aBB"),
        ("{% for a, b in {'x': {'y': 1}}.items() if b.y is odd %}{{ a }}{{ '}}' }}{% endfor %}", "x}}"),
        ("{% set a, b = 1, 2 %}{% set c | upper %}{{ 'xyz'[a:][::-1] }}{% endset %}{{ c }}{{ b }}", "ZY2"),
        ("{% macro m(a, b=[1]) %}{{ a + b[0] }}{% endmacro %}{% filter trim %} {{ m(*[1]) }} {% endfilter %}", "2"),
        ("{# {{ #}{% raw %}{{ x }} {% y{% endraw %}", "{{ x }} {% y"),
        (
            "  {% if 1 %}\n  a long line of plain text\n  {%- endif %}\n{{ 1 -}}  \n another long line",
            "  a long line of plain text1another long line",
        ),
        (
            "{% set it = namespace(x=[[1]]) %}{% for _ in range(9999) %}{% set it.x = [it.x[0][:]] %}{% endfor %}{{ it.x }}",
            "[[1]]",
        ),
    ] {
        let tokenizer = with_template("qwen2", source);
        assert_eq!(tokenizer.decode(&tokenizer.encode_chat(&[]).unwrap()), expected);
    }
}
