//! Commands that are given a hub name.

use std::{
    fs,
    io::{self, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

use serde_json::Value as Json;
use vkinfer::{DType, Model};

use crate::{
    command_line::{Desk, Printed, finish},
    support::{
        assert_mentions,
        gguf::Gguf,
        hub::{MockHub, read_request},
        on_cpu,
        tiny::Tiny,
    },
};

const ANSWER: &str = "run -m org/repo -p hi -n 3 --temp 0 --backend cpu";

fn serve(gguf: Gguf) -> MockHub {
    MockHub::new([("m.gguf", gguf.bytes())])
}

#[track_caller]
fn run(hub: &MockHub, line: &str, code: i32) -> Printed {
    let desk = Desk::new();
    finish(hub.direct(&mut desk.command(line)), code)
}

#[track_caller]
fn assert_only_headers_were_read(hub: &MockHub) {
    assert!(!hub.cached("").exists());
    let mut downloads = hub.requests().into_iter().filter(|it| it.is_download() && !it.path.ends_with(".json"));
    assert!(downloads.all(|it| it.header("range") == Some("bytes=0-262143")));
}

#[test]
fn plan_inspect_and_tokenize_read_headers_alone() {
    let desk = Desk::new();
    let parts = Tiny::usual().gguf().split(2).into_iter().zip(1..);
    let split = MockHub::new(parts.map(|(bytes, number)| (format!("m-0000{number}-of-00002.gguf"), bytes)));
    let folder = tempfile::tempdir().unwrap();
    Tiny::new(&[DType::BF16], true).write_folder(folder.path());
    let files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap());
    let safetensors =
        MockHub::new(files.map(|it| (it.file_name().into_string().unwrap(), fs::read(it.path()).unwrap())));

    for (hub, local) in [(&split, "tiny.gguf"), (&safetensors, folder.path().to_str().unwrap())] {
        let json =
            |line: &str| serde_json::from_str::<Json>(&run(hub, &format!("{line} -m org/repo --json"), 0).out).unwrap();
        assert_eq!(json("inspect")["types"], desk.json(&format!("inspect -m {local}"))["types"]);
        let plan = "plan -c 64 -ngl 1 --device 0";
        let expected = desk.json(&format!("{plan} -m {local}"));
        let found = json(plan);
        assert_eq!(found["host_bytes"], expected["host_bytes"]);
        assert_eq!(found["devices"][0]["total_bytes"], expected["devices"][0]["total_bytes"]);
        assert_only_headers_were_read(hub);
    }
    assert_eq!(run(&split, "tokenize -m org/repo", 0).out, "[]\n");
    let preview = split.client().find("org/repo").unwrap().preview().unwrap();
    assert_mentions(Model::load(preview, &on_cpu()).unwrap_err(), &["download the model first"]);
    assert_only_headers_were_read(&split);
}

#[test]
fn a_model_that_cannot_run_or_fit_is_not_downloaded() {
    let usual = || Tiny::usual().gguf();
    for (gguf, line, expected) in [
        (usual().with("general.architecture", "mamba"), ANSWER, "\"mamba\" is not supported"),
        (usual().with("general.architecture", "mamba"), "tune -m org/repo", "\"mamba\" is not supported"),
        (usual().without("tokenizer.chat_template"), ANSWER, "no chat template"),
        (usual(), "chat -m org/repo --vram-budget 1M", "does not fit"),
    ] {
        let hub = serve(gguf);
        assert_mentions(run(&hub, line, 1).err, &[expected]);
        assert_only_headers_were_read(&hub);
    }
}

#[test]
fn the_program_follows_the_standard_variables() {
    let desk = Desk::new();
    let hub = serve(Tiny::usual().gguf());
    let expected = desk.run(&ANSWER.replace("org/repo", "tiny.gguf"), 0).out;
    let with = |name: &str, value: &str, code| finish(hub.direct(&mut desk.command(ANSWER)).env(name, value), code);
    assert_mentions(with("HF_HUB_OFFLINE", "1", 1).err, &["org/repo", "HF_HUB_OFFLINE"]);
    desk.write("token", "saved\r\n");
    for (name, value, token) in [("HF_TOKEN", "mine", "Bearer mine"), ("HF_TOKEN_PATH", "token", "Bearer saved")] {
        let earlier = hub.requests().len();
        assert_eq!(with(name, value, 0).out, expected);
        assert_eq!(hub.requests()[earlier].header("authorization"), Some(token));
    }
    assert!(hub.cached("snapshots/c1/m.gguf").exists());
    assert_eq!(with("HF_HUB_OFFLINE", "1", 0).out, expected);
}

#[test]
fn a_download_goes_through_the_proxy() {
    let desk = Desk::new();
    let hub = serve(Tiny::usual().gguf());
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", proxy.local_addr().unwrap());
    let real = hub.endpoint.trim_start_matches("http://").to_owned();
    // Only the proxy leads from this address, where nothing answers, to the hub.
    let decoy = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    thread::spawn(move || {
        for mut client in proxy.incoming().flatten() {
            let request = read_request(&client).unwrap();
            assert_eq!((&*request.method, request.path), ("CONNECT", decoy.to_string()));
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            let server = TcpStream::connect(&real).unwrap();
            for (mut from, mut to) in [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)] {
                thread::spawn(move || io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write)));
            }
        }
    });
    let mut command = desk.command(ANSWER);
    hub.direct(&mut command).env("HF_ENDPOINT", format!("http://{decoy}")).env("HTTP_PROXY", address);
    for name in ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"] {
        command.env_remove(name);
    }
    finish(&mut command, 0);
    assert!(hub.cached("snapshots/c1/m.gguf").exists());
}
