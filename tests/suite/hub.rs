//! Downloads, from a pretended hub on the loopback address.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    sync::{Arc, Mutex},
};

use vkinfer::hub::{Hub, is_model_name};

use crate::{command_line::vkinfer, support::assert_mentions};

const FILES: [&str; 6] = [
    "README.md",
    "m-Q8_0.gguf",
    "big/m-Q4_K_M-00001-of-00002.gguf",
    "big/m-Q4_K_M-00002-of-00002.gguf",
    "../m-F16.gguf",
    "m_bf16.gguf",
];

fn contents(name: &str) -> Vec<u8> {
    name.repeat(1000).into()
}

/// Like the real hub, it redirects to storage. Its first download breaks off halfway.
fn answer(mut client: TcpStream, log: &Mutex<Vec<String>>) {
    let lines =
        Vec::from_iter(BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
    let request = lines.join("\n");
    let path = lines[0].split(' ').nth(1).unwrap();
    let is_first_download = !log.lock().unwrap().iter().any(|it| it.starts_with("GET /storage/"));
    log.lock().unwrap().push(request.clone());
    let (status, headers, body) = if path == "/api/models/org/repo/revision/main" {
        let siblings = FILES.map(|name| serde_json::json!({"rfilename": name}));
        (200, String::new(), serde_json::json!({"sha": "abc123", "siblings": siblings}).to_string().into_bytes())
    } else if let Some(name) = path.strip_prefix("/org/repo/resolve/abc123/") {
        let (tag, len) = (FILES.iter().position(|it| *it == name).unwrap(), contents(name).len());
        (
            302,
            format!("Location: /storage/{name}\r\nX-Linked-Etag: \"hash{tag}\"\r\nX-Linked-Size: {len}\r\n"),
            Vec::new(),
        )
    } else if let Some(name) = path.strip_prefix("/storage/") {
        let start = lines
            .iter()
            .find_map(|it| it.to_lowercase().strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok());
        (if start.is_some() { 206 } else { 200 }, String::new(), contents(name).split_off(start.unwrap_or(0)))
    } else {
        (404, String::new(), Vec::new())
    };
    let sent = if path.starts_with("/storage/") && is_first_download { body.len() / 2 } else { body.len() };
    write!(client, "HTTP/1.1 {status} -\r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n", body.len())
        .unwrap();
    client.write_all(&body[..sent]).unwrap();
}

fn serve(cache: &Path) -> (Hub, Arc<Mutex<Vec<String>>>) {
    let (listener, log) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::default()));
    let mut hub = Hub::default();
    hub.endpoint = format!("http://{}", listener.local_addr().unwrap());
    (hub.cache, hub.token, hub.offline) = (cache.into(), Some("secret".into()), false);
    let writer = log.clone();
    std::thread::spawn(move || listener.incoming().take(100).for_each(|client| answer(client.unwrap(), &writer)));
    (hub, log)
}

#[test]
fn a_download_resumes_into_the_standard_cache_and_then_works_offline() {
    let cache = tempfile::tempdir().unwrap();
    let (mut hub, log) = serve(cache.path());
    assert_mentions(hub.fetch("org/repo").unwrap_err(), &["org/repo", "run again to resume"]);
    let path = hub.fetch("org/repo").unwrap();

    let repository = cache.path().join("models--org--repo");
    assert_eq!(path, repository.join("snapshots/abc123").join(FILES[2]));
    assert_eq!(fs::read(&path).unwrap(), contents(FILES[2]));
    assert_eq!(fs::read(repository.join("blobs/hash3")).unwrap(), contents(FILES[3]));
    assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), "abc123");
    let requests = log.lock().unwrap().clone();
    assert!(requests.iter().any(|it| it.contains("bytes=16000-")));
    assert!(
        requests.iter().all(|it| it.contains("Bearer secret") != it.contains(" /storage/")),
        "only the hub sees the token"
    );

    hub.offline = true;
    assert_eq!(hub.fetch("org/repo:q4_k_m").unwrap(), path);
    assert_mentions(hub.fetch("org/repo:Q8_0").unwrap_err(), &["HF_HUB_OFFLINE"]);
    assert_eq!(log.lock().unwrap().len(), requests.len());
}

#[test]
fn a_cached_model_outlives_its_hub_and_a_newer_revision() {
    let cache = tempfile::tempdir().unwrap();
    let (mut hub, _) = serve(cache.path());
    let path = hub.fetch("org/repo:BF16").or_else(|_| hub.fetch("org/repo:BF16")).unwrap();
    assert_eq!(fs::read(&path).unwrap(), contents(FILES[5]));
    fs::write(cache.path().join("models--org--repo/refs/main"), "def456").unwrap();
    hub.endpoint += "/gone";
    assert_eq!(hub.fetch("org/repo:BF16").unwrap(), path);
}

#[test]
fn the_program_follows_the_standard_variables() {
    let home = tempfile::tempdir().unwrap();
    let (hub, log) = serve(home.path());
    let complaint = |offline| {
        let mut command = vkinfer(&["inspect", "-m", "org/repo:Q8_0"]);
        command.env_remove("HF_HUB_CACHE").env("HF_HOME", home.path()).env("HF_ENDPOINT", &hub.endpoint);
        command.env("HF_TOKEN", "mine").env("HF_HUB_OFFLINE", offline);
        String::from_utf8(command.assert().code(1).get_output().stderr.clone()).unwrap()
    };
    assert_mentions(complaint("1"), &["org/repo", "HF_HUB_OFFLINE"]);
    assert_mentions(complaint("0"), &["run again to resume"]);
    let path = home.path().join("hub").join("models--org--repo").join("snapshots").join("abc123").join(FILES[1]);
    for offline in ["0", "1"] {
        assert_mentions(complaint(offline), &[path.to_str().unwrap(), "not a GGUF"]);
    }
    assert_mentions(&log.lock().unwrap()[0], &["Bearer mine"]);
}

#[test]
fn an_unknown_model_or_type_says_what_there_is() {
    let cache = tempfile::tempdir().unwrap();
    let (hub, _) = serve(cache.path());
    assert_mentions(hub.fetch("org/other").unwrap_err(), &["org/other", "404", "HF_TOKEN"]);
    // The only F16 file would lie outside the cache.
    assert_mentions(hub.fetch("org/repo:F16").unwrap_err(), &["m-Q8_0.gguf"]);
}

#[test]
fn paths_are_not_taken_for_hub_names() {
    assert!(is_model_name("org/repo-1.5") && is_model_name("org/repo:Q8_0"));
    for path in ["model", "models/m.gguf", "./m", "../m", "/a/b", "a/b/c", "a/"] {
        assert!(!is_model_name(path), "{path}");
    }
}
