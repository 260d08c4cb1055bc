//! The server over plain HTTP: its limits, its guards, its cache and its faults.

use std::io::{Read, Write};

use serde_json::{Value as Json, json};

use crate::{
    command_line::Desk,
    embeddings::unit_mean,
    support::{
        assert_mentions, assert_within,
        families::Family,
        gguf::{Gguf, Value},
        puppet::{TEMPLATE, puppet},
        served::{Served, read_until},
        tiny::Tiny,
    },
};

const CHAT: &str = "/v1/chat/completions";

fn ask(text: &str) -> Json {
    json!({"messages": [{"role": "user", "content": text}]})
}

fn with(mut body: Json, more: Json) -> Json {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// It goes on until the context is full, which takes minutes.
fn endless(stream: bool) -> Json {
    with(ask("Count"), json!({"stream": stream}))
}

#[test]
fn bad_requests_get_their_status_in_the_shape_of_their_protocol() {
    let served = Served::on_cpu(&puppet(), "-c 256 -v");
    let image = json!({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]});
    let schema = |schema| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let chat = |more: Json| with(ask("Secret"), more).to_string();
    let cases = [
        (CHAT, "{".to_owned(), "not valid JSON"),
        (CHAT, "[]".to_owned(), "JSON object"),
        (CHAT, "[".repeat(100_000), "recursion limit"),
        (CHAT, "{}".to_owned(), "messages"),
        (CHAT, r#"{"messages": []}"#.to_owned(), "no messages"),
        (CHAT, r#"{"messages": [{"role": 1}]}"#.to_owned(), "messages[0].role"),
        (CHAT, r#"{"messages": [{"role": "end", "content": ""}]}"#.to_owned(), "role must be"),
        (CHAT, image.to_string(), "image_url"),
        (CHAT, chat(json!({"temperature": -1})), "temperature"),
        (CHAT, chat(json!({"temperature": "hot"})), "temperature"),
        (CHAT, chat(json!({"n": 2})), "of n"),
        (CHAT, chat(json!({"stop": vec!["a"; 65]})), "at most 64"),
        (CHAT, chat(json!({"logit_bias": {"999": 1}})), "token 999"),
        (CHAT, chat(json!({"logprobs": true, "top_logprobs": 21})), "at most 20"),
        (CHAT, chat(json!({"tool_choice": "required"})), "no tools"),
        (CHAT, chat(schema(json!({"type": "sting"}))), "sting"),
        (CHAT, chat(schema(json!({"const": "x".repeat(2 << 20)}))), "limit"),
        (CHAT, with(ask(&"Secret".repeat(60)), json!({"stream": true})).to_string(), "prompt is too long"),
        ("/v1/completions", r#"{"prompt": [999]}"#.to_owned(), "999"),
        ("/v1/completions", r#"{"prompt": ["a", "b"]}"#.to_owned(), "one prompt"),
        ("/v1/embeddings", r#"{"input": []}"#.to_owned(), "empty"),
        ("/v1/responses", r#"{"input": "a", "previous_response_id": "b"}"#.to_owned(), "stores nothing"),
        ("/v1/messages", image.to_string().replace("image_url", "image"), "image"),
        ("/v1/messages/count_tokens", "".to_owned(), "not valid JSON"),
        ("/detokenize", r#"{"tokens": [999]}"#.to_owned(), "999"),
    ];
    for (path, body, expected) in cases {
        let answer = served.call("POST", path, &[], body.as_bytes());
        let error = answer.json();
        assert_eq!((answer.status, &error["error"]["type"]), (400, &json!("invalid_request_error")), "{expected}");
        assert_eq!(error["type"] == "error", path.starts_with("/v1/messages"));
        assert_mentions(&error["error"]["message"], &[expected]);
        assert!(!answer.text.contains("--") && !answer.text.contains("model.gguf"), "{}", answer.text);
    }
    assert_eq!([served.get("/nowhere").status, served.get(CHAT).status], [404, 405]);

    // The length alone is enough for a refusal.
    let mut stream = served.connect();
    write!(stream, "POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 40000000\r\n\r\n").unwrap();
    assert!(read_until(&mut stream, "request_too_large").starts_with("HTTP/1.1 413"));

    let odd = format!("\u{feff}{}", chat(json!({"unknown": {"field": 1}, "stop": null, "max_tokens": -1})));
    assert_eq!(served.call("POST", CHAT, &[], odd.as_bytes()).json()["choices"][0]["finish_reason"], "stop");
    assert!(served.log().contains("tokens in") && !served.log().contains("Secret"), "{}", served.log());
}

#[test]
fn on_loopback_only_local_or_allowed_names_are_served() {
    let served = Served::on_cpu(&puppet(), "--allow-host box.example --allow-origin https://ui.example");
    for (name, value, status) in [
        ("host", "localhost:1", 200),
        ("host", "[::1]:8080", 200),
        ("host", "box.example:8080", 200),
        ("host", "rebound.example", 403),
        ("host", "localhost.rebound.example", 403),
        ("origin", "http://localhost:3000", 200),
        ("origin", "https://ui.example", 200),
        ("origin", "http://127.0.0.1.other.example", 403),
        ("origin", "null", 403),
    ] {
        let answer = served.call("GET", "/v1/models", &[(name, value)], &[]);
        assert_eq!(answer.status, status, "{value}");
        let is_readable = answer.headers.get("access-control-allow-origin").is_some_and(|origin| origin == value);
        assert_eq!(is_readable, name == "origin" && status == 200, "{value}");
        assert!(!answer.text.contains("--"), "{}", answer.text);
    }
    assert_mentions(served.log(), &["--allow-host"]);
}

#[test]
fn the_key_guards_all_but_the_health_check() {
    let served = Served::on_cpu(&puppet(), "--api-key first,second");
    assert!(!served.announcement.contains("first"));
    assert_eq!(served.get("/health").status, 200);
    for path in ["/v1/models", "/metrics", "/nowhere"] {
        assert_eq!(served.get(path).status, 401);
    }
    assert_eq!(served.post("/v1/messages", &ask("Q")).json()["error"]["type"], "authentication_error");
    for (name, value, status) in [
        ("authorization", "Bearer first", 200),
        ("authorization", "bearer second", 200),
        ("x-api-key", "second", 200),
        ("authorization", "Bearer firs", 401),
        ("authorization", "Basic first", 401),
        ("x-api-key", "", 401),
    ] {
        assert_eq!(served.call("GET", "/v1/models", &[(name, value)], &[]).status, status, "{value}");
    }
    let question = [("origin", "http://localhost:3000"), ("access-control-request-headers", "authorization")];
    let preflight = served.call("OPTIONS", CHAT, &question, &[]);
    assert!(preflight.status == 204 && preflight.headers["access-control-allow-headers"] == "authorization");
}

#[test]
fn a_full_queue_is_refused_and_a_client_that_leaves_frees_its_work() {
    let served = Served::on_cpu(&puppet(), "-np 1 --max-queue 3");
    let running = served.begin(CHAT, &endless(false));
    served.wait_until(|| served.metric("requests_running") == 1.0);
    let responses = json!({"input": "Q", "stream": true});
    let mut waiting = [(CHAT, endless(true)), ("/v1/messages", endless(true)), ("/v1/responses", responses)]
        .map(|(path, body)| served.begin(path, &body));
    served.wait_until(|| served.metric("requests_waiting") == 3.0);
    let refused = served.post("/v1/messages", &ask("Q"));
    assert_eq!((refused.status, &refused.json()["error"]["type"]), (429, &json!("rate_limit_error")));

    // A stream that has nothing to say yet is kept alive.
    for (stream, sign) in waiting.iter_mut().zip([": keep-alive", "event: ping", "\"sequence_number\":2"]) {
        read_until(stream, sign);
    }
    drop((running, waiting));
    served.wait_until(|| served.metric("request_duration_seconds_count") == 4.0);
    assert!(served.metric("cancelled_requests_total") >= 3.0);
    assert_eq!([served.metric("requests_running"), served.metric("kv_cache_used_tokens")], [0.0; 2]);
    assert_eq!(served.post(CHAT, &ask("Q")).status, 200);
}

#[test]
fn a_connection_that_says_nothing_is_closed() {
    let served = Served::on_cpu(&puppet(), "--timeout 1");
    let starts = [
        "",
        "GET /hea",
        "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n",
        "POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
    ];
    let streams = starts.map(|start| {
        let mut stream = served.connect();
        stream.write_all(start.as_bytes()).unwrap();
        stream
    });
    // One that waits for a reply is not idle.
    let mut busy = served.begin(CHAT, &endless(false));
    for (mut stream, expected) in streams.into_iter().zip(["", "", "200 OK", "408"]) {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        assert_mentions(text, &[expected]);
    }
    busy.set_read_timeout(Some(std::time::Duration::from_secs(1))).unwrap();
    assert!(busy.read(&mut [0]).is_err());
}

#[cfg(unix)]
#[test]
fn sigterm_finishes_what_is_running() {
    let mut served = Served::on_cpu(&puppet(), "");
    let _idle = served.connect();
    let mut stream = served.begin(CHAT, &with(endless(true), json!({"max_tokens": 600})));
    read_until(&mut stream, "one,");
    let id = served.child.id().to_string();
    assert!(std::process::Command::new("sh").args(["-c", "kill -TERM $0", &id]).status().unwrap().success());
    let rest = read_until(&mut stream, "[DONE]");
    assert_eq!(rest.matches(" two,").count(), 300);
    assert!(served.child.wait().unwrap().success());
    assert_mentions(served.log(), &["finishing"]);
}

#[cfg(target_os = "linux")]
#[test]
fn after_a_lost_device_requests_get_503_and_then_are_served_again() {
    let served = Served::start(&puppet(), "-c 512 -np 1", |folder| {
        crate::support::simulated::simulate(&["lose_at=300"], folder)
    });
    let long = with(endless(false), json!({"max_tokens": 400}));
    let answer = served.post(CHAT, &long);
    assert_eq!((answer.status, &answer.json()["error"]["type"]), (503, &json!("server_error")), "{}", served.log());
    served.wait_until(|| served.get("/health").status == 200);
    assert_eq!(served.post(CHAT, &ask("Q")).json()["choices"][0]["message"]["content"], "Hello there, wörld!!");
    assert_eq!(served.metric("reloads_total"), 1.0);
    assert_mentions(served.log(), &["was lost", "serving goes on"]);
}

/// A tiny model of a family, which has 40 tokens, with a vocabulary of letters and the puppet's template.
fn lettered(family: &str) -> Gguf {
    let controls = ["<s>", "</s>", "<|turn|>", "<think>", "</think>"].map(String::from);
    let tokens = controls.into_iter().chain(('a'..='z').chain("ĠĊ0123456".chars()).map(String::from));
    let types = (0..40).map(|id| Value::U32(if id < 5 { 3 } else { 1 }));
    let mut tokens = Vec::from_iter(tokens.map(Value::Text));
    tokens[39] = "zz".into();
    (Family::named(family).convert())
        .with("tokenizer.ggml.model", "gpt2")
        .with("tokenizer.ggml.pre", "qwen2")
        .with("tokenizer.ggml.tokens", Value::List(tokens))
        .with("tokenizer.ggml.token_type", Value::List(types.collect()))
        .with("tokenizer.ggml.merges", Value::List(vec!["z z".into()]))
        .with("tokenizer.ggml.eos_token_id", Value::U32(1))
        // With this, the prompt's last whole page lies beyond where the next turn parts from it.
        .with("tokenizer.chat_template", &*format!("{TEMPLATE}{{{{ 'hm ' * 8 if add_generation_prompt }}}}"))
}

#[test]
fn five_conversations_on_two_slots_pay_only_for_what_is_new() {
    // Dense, windowed and recurrent. The cache on the device holds two of the conversations.
    for family in ["llama", "gemma3", "lfm2"] {
        let served = Served::on_cpu(&lettered(family), "-np 2 -c 2048");
        let mut random = fastrand::Rng::with_seed(1);
        let mut words = |count: usize| String::from_iter((0..count).map(|_| random.lowercase()));
        let mut conversations = Vec::from_iter((0..5).map(|_| vec![json!({"role": "user", "content": words(800)})]));
        for turn in 0..3 {
            for messages in &mut conversations {
                let billing = json!({"type": "text", "text": format!("x-anthropic-billing-header: {}", words(9))});
                let system = json!([billing, {"type": "text", "text": "be brief"}]);
                let body = json!({"system": system, "messages": messages, "max_tokens": 4, "ignore_eos": true});
                let usage = served.post("/v1/messages", &body).json()["usage"].take();
                let [reused, new] = ["cache_read_input_tokens", "input_tokens"].map(|key| usage[key].as_f64().unwrap());
                assert!(turn == 0 || reused / (reused + new) >= 0.9, "{family}, turn {turn}: {usage}");
                let thought = json!({"type": "thinking", "thinking": words(30), "signature": ""});
                messages.push(json!({"role": "assistant", "content": [thought, {"type": "text", "text": words(6)}]}));
                messages.push(json!({"role": "system", "content": words(6)}));
                messages.push(json!({"role": "user", "content": words(6)}));
            }
        }
        assert!(served.metric("host_cache_bytes") > 0.0 && served.metric("reused_tokens_total") > 8000.0);
    }
}

#[test]
fn logprobs_embeddings_and_tokens_are_those_of_the_model() {
    let tiny = Tiny::new(&[vkinfer::DType::F32], true);
    let served = Served::on_cpu(&tiny.gguf(), "-c 64");
    let tokens = served.post("/tokenize", &json!({"content": "!\"</s>", "add_special": true})).json()["tokens"].take();
    assert_eq!(tokens, json!([0, 2, 3, 1]));
    assert_eq!(served.post("/detokenize", &json!({"tokens": tokens})).json()["content"], "<s>!\"</s>");

    let body = json!({"prompt": [0, 2, 3], "max_tokens": 1, "temperature": 0, "logprobs": 1});
    let found = served.post("/v1/completions", &body).json()["choices"][0]["logprobs"]["token_logprobs"][0].take();
    let logits = tiny.logits(&[0, 2, 3]).split_off(2 * 301);
    let expected = logits.iter().copied().fold(f32::MIN, f32::max) - logits.iter().map(|it| it.exp()).sum::<f32>().ln();
    assert!((found.as_f64().unwrap() as f32 - expected).abs() < 0.01, "{found} for {expected}");

    let found = served.post("/v1/embeddings", &json!({"input": "!\""})).json()["data"][0]["embedding"].take();
    let found: Vec<f32> = serde_json::from_value(found).unwrap();
    assert_within(&found, &unit_mean(&tiny.hidden_states(&[0, 2, 3])[2..]), 1e-2);
}

#[test]
fn the_tools_of_codex_are_called_by_their_namespace_and_kind() {
    let served = Served::on_cpu(&puppet(), "--temp 0 -n 300");
    let inner = json!({"type": "function", "name": "read", "parameters": {"type": "object", "properties": {}}});
    let tools = json!([{"type": "web_search"}, {"type": "namespace", "name": "mcp__files", "tools": [inner]}]);
    let body = json!({"input": "Q", "tools": tools, "tool_choice": "required", "logit_bias": {"1": 1000}});
    let output = served.post("/v1/responses", &body).json()["output"].take();
    let call = output.as_array().unwrap().last().unwrap();
    assert_eq!(json!([call["type"], call["namespace"], call["name"]]), json!(["function_call", "mcp__files", "read"]));

    let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "sunny"});
    let input = json!([{"role": "user", "content": "Q"}, {"role": "developer", "content": "R"}, call, result]);
    let output = served.post("/v1/responses", &json!({"input": input, "tools": tools})).json()["output"].take();
    assert_eq!(output[0]["content"][0]["text"], "It is fine in Oslo.");

    let input =
        json!([{"type": "additional_tools", "role": "developer", "tools": tools}, {"role": "user", "content": "Q"}]);
    let body = json!({"input": input, "tool_choice": "required", "logit_bias": {"1": 1000}});
    let output = served.post("/v1/responses", &body).json()["output"].take();
    assert_eq!(output.as_array().unwrap().last().unwrap()["namespace"], "mcp__files");

    let custom = json!({"input": "Q", "tools": [{"type": "custom", "name": "get_weather"}]});
    assert_eq!(served.post("/v1/responses", &custom).json()["output"][2]["type"], "custom_tool_call");
}

#[test]
fn a_start_that_fails_says_why_and_the_flags_of_llama_server_work() {
    let served = Served::on_cpu(&puppet(), "-np -1 -a name --jinja --metrics --embeddings -cram 64 -to 600 --no-webui");
    assert_eq!(served.get("/v1/models").json()["data"][0]["id"], "name");
    let desk = Desk::new();
    let port = served.address.rsplit(':').next().unwrap();
    assert_mentions(desk.run(&format!("serve -m tiny.gguf --port {port}"), 1).err, &[port, "--port"]);
    assert_mentions(desk.run("serve -m ./missing.gguf --port 0", 1).err, &["missing.gguf"]);
    assert_mentions(desk.run("serve -m tiny.gguf -np 0", 2).err, &["--parallel"]);
}
