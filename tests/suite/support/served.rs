//! `vkinfer serve` on a free port of loopback, and plain HTTP to call it with.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde_json::Value as Json;
use tempfile::TempDir;

use super::gguf::Gguf;

const PATIENCE: Duration = Duration::from_secs(120);

pub struct Served {
    pub child: Child,
    /// Such as `127.0.0.1:8080`.
    pub address: String,
    /// What it printed once it was ready.
    pub announcement: String,
    folder: TempDir,
}

pub struct Answer {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub text: String,
}

impl Answer {
    pub fn json(&self) -> Json {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("{}: {}", self.status, self.text))
    }
}

impl Served {
    pub fn on_cpu(gguf: &Gguf, flags: &str) -> Self {
        Self::start(gguf, &format!("--backend cpu -t 1 {flags}"), |_| Vec::new())
    }

    /// `prepare` gets the folder that it runs in, and returns variables for it.
    pub fn start(gguf: &Gguf, flags: &str, prepare: impl FnOnce(&Path) -> Vec<(String, OsString)>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("model.gguf"), gguf.bytes()).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_vkinfer"));
        command.args(["serve", "-m", "model.gguf", "--port", "0"]).args(flags.split_whitespace()).current_dir(&folder);
        command.env("VKINFER_CACHE", folder.path().join("cache")).env_remove("VKINFER_API_KEY");
        command.envs(prepare(folder.path())).stderr(File::create(folder.path().join("log")).unwrap());
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let announcement = Vec::from_iter(lines.take_while(|line| !line.starts_with("codex"))).join("\n");
        let address = announcement.split("http://").nth(1).and_then(|rest| rest.lines().next()).map(str::to_owned);
        let served = Self { child, address: address.unwrap_or_default(), announcement, folder };
        assert!(!served.address.is_empty(), "{}", served.log());
        served
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    pub fn call(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Answer {
        let config = ureq::config::Config::builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let request = ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let (head, mut body) = agent.run(request.body(body).unwrap()).unwrap().into_parts();
        Answer { status: head.status.as_u16(), headers: head.headers, text: body.read_to_string().unwrap() }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.call("GET", path, &[], &[])
    }

    pub fn post(&self, path: &str, body: &Json) -> Answer {
        self.call("POST", path, &[], body.to_string().as_bytes())
    }

    pub fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    /// Sends a request, and leaves the reading to the caller.
    pub fn begin(&self, path: &str, body: &Json) -> TcpStream {
        let body = body.to_string();
        let mut stream = self.connect();
        let head = format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n");
        write!(stream, "{head}Content-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream
    }

    pub fn metric(&self, name: &str) -> f64 {
        let report = self.get("/metrics").text;
        let value = report.lines().find_map(|line| line.strip_prefix(&format!("vkinfer_{name} ")));
        value.unwrap_or_else(|| panic!("no {name} in {report}")).parse().unwrap()
    }

    #[track_caller]
    pub fn wait_until(&self, condition: impl Fn() -> bool) {
        let start = Instant::now();
        while !condition() {
            assert!(start.elapsed() < PATIENCE, "{}", self.log());
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Reads until `wanted` has come, and returns all that did.
#[track_caller]
pub fn read_until(stream: &mut TcpStream, wanted: &str) -> String {
    let mut bytes = Vec::new();
    while !bytes.ends_with(wanted.as_bytes()) {
        let mut byte = [0];
        assert_eq!(stream.read(&mut byte).unwrap(), 1, "no {wanted:?} in {}", String::from_utf8_lossy(&bytes));
        bytes.extend(byte);
    }
    String::from_utf8(bytes).unwrap()
}
