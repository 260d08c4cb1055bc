//! A pretended Hugging Face hub on the loopback address, whose answers a test can tamper with.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
};

use assert_cmd::Command;
use serde_json::json;
use sha2::Digest;
use tempfile::TempDir;
use vkinfer::hub::Hub;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// By name in lower case.
    pub headers: BTreeMap<String, String>,
}

impl Request {
    pub fn is_download(&self) -> bool {
        self.method == "GET" && self.path.starts_with("/storage/")
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

#[derive(Default)]
pub struct Response {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    /// It may be shorter than `content-length` says.
    pub body: Vec<u8>,
    /// Whether nothing at all is sent, until the client gives up.
    pub stalls: bool,
}

impl Response {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { status, headers: [("content-length", body.len().to_string())].into(), body, stalls: false }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }
}

type Tamper = Box<dyn FnMut(&Request, &mut Response) + Send>;

struct State {
    commit: String,
    files: BTreeMap<String, Vec<u8>>,
    tamper: Tamper,
    log: Vec<(Request, usize)>,
}

/// Serves `org/repo`, and has a cache for its clients.
pub struct MockHub {
    pub endpoint: String,
    pub home: TempDir,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn new<Name: ToString>(files: impl IntoIterator<Item = (Name, Vec<u8>)>) -> Self {
        let files = files.into_iter().map(|(name, bytes)| (name.to_string(), bytes)).collect();
        let state = State { commit: "c1".into(), files, tamper: Box::new(|_, _| {}), log: Vec::new() };
        let state = Arc::new(Mutex::new(state));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let shared = state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let state = shared.clone();
                thread::spawn(move || serve(client, &state));
            }
        });
        Self { endpoint, home: tempfile::tempdir().unwrap(), state }
    }

    pub fn client(&self) -> Hub {
        let mut hub = Hub::default();
        hub.endpoint = self.endpoint.clone();
        hub.cache = self.home.path().join("hub");
        hub.token = None;
        hub.offline = false;
        hub
    }

    pub fn direct<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        for name in ["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"] {
            command.env_remove(name);
        }
        command.env("HF_HOME", self.home.path()).env("HF_ENDPOINT", &self.endpoint)
    }

    /// A path in the repository's folder of the cache.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--org--repo").join(path)
    }

    pub fn commit(&self, commit: &str, name: &str, bytes: &[u8]) {
        let mut state = self.state.lock().unwrap();
        state.commit = commit.into();
        state.files.insert(name.into(), bytes.into());
    }

    pub fn tamper(&self, tamper: impl FnMut(&Request, &mut Response) + Send + 'static) {
        self.state.lock().unwrap().tamper = Box::new(tamper);
    }

    /// Tampers with downloads, which it numbers from zero.
    pub fn tamper_downloads(&self, mut tamper: impl FnMut(usize, &mut Response) + Send + 'static) {
        let mut numbers = 0..;
        self.tamper(move |request, response| {
            if request.is_download() {
                tamper(numbers.next().unwrap(), response);
            }
        });
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().unwrap().log.iter().map(|(request, _)| request.clone()).collect()
    }

    pub fn downloaded_bytes(&self) -> usize {
        self.state.lock().unwrap().log.iter().filter(|(request, _)| request.is_download()).map(|(_, len)| len).sum()
    }
}

/// Weights are named by their SHA-256, and the rest as git names it.
pub fn etag(name: &str, bytes: &[u8]) -> String {
    match name.ends_with(".gguf") || name.ends_with(".safetensors") {
        true => hex::encode(sha2::Sha256::digest(bytes)),
        false => hex::encode(sha1::Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())),
    }
}

pub fn read_request(client: &TcpStream) -> Option<Request> {
    let mut lines = BufReader::new(client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(str::to_owned);
    let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    Some(Request { method: words.next()?, path: words.next()?, headers: lines.filter_map(header).collect() })
}

fn serve(mut client: TcpStream, state: &Mutex<State>) {
    let Some(request) = read_request(&client) else { return };
    let mut state = state.lock().unwrap();
    let mut response = answer(&request, &state);
    (state.tamper)(&request, &mut response);
    state.log.push((request.clone(), response.body.len()));
    drop(state);
    if response.stalls {
        let _ = client.read(&mut [0]);
        return;
    }
    let headers = String::from_iter(response.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
    let head = format!("HTTP/1.1 {} -\r\n{headers}connection: close\r\n\r\n", response.status);
    let body = if request.method == "HEAD" { &[][..] } else { &response.body };
    // The client may have had enough.
    let _ = client.write_all(&[head.as_bytes(), body].concat());
}

/// Like the real hub, it gives a file's hash and redirects to storage.
fn answer(request: &Request, state: &State) -> Response {
    let path = request.path.replace("%20", " ").replace("%23", "#");
    if path == "/api/models/org/repo/revision/main" {
        let siblings = Vec::from_iter(state.files.keys().map(|name| json!({"rfilename": name})));
        return Response::new(200, json!({"sha": state.commit, "siblings": siblings}).to_string());
    }
    let resolve = format!("/org/repo/resolve/{}/", state.commit);
    if let Some((name, bytes)) = path.strip_prefix(&resolve).and_then(|name| state.files.get_key_value(name)) {
        return Response::new(302, "")
            .with("location", request.path.replace(&resolve, "/storage/"))
            .with("x-linked-etag", format!("\"{}\"", etag(name, bytes)))
            .with("x-linked-size", bytes.len());
    }
    let Some(bytes) = path.strip_prefix("/storage/").and_then(|name| state.files.get(name)) else {
        return Response::new(404, json!({"error": "Repository not found"}).to_string());
    };
    let Some((first, last)) = request.header("range").and_then(|it| it.strip_prefix("bytes=")?.split_once('-')) else {
        return Response::new(200, &bytes[..]);
    };
    let first: usize = first.parse().unwrap();
    let last = last.parse().unwrap_or(usize::MAX).min(bytes.len() - 1);
    Response::new(206, &bytes[first..=last]).with("content-range", format!("bytes {first}-{last}/{}", bytes.len()))
}
