//! Downloads by the library, from a hub that misbehaves.

use std::{fs, ops::ControlFlow, path::PathBuf};

use vkinfer::{Error, OnProgress, hub::is_model_name};

use crate::support::{
    assert_mentions,
    hub::{MockHub, Response, etag},
};

const MODEL: &str = "m-Q4_K_M.gguf";
const PAGE: &str = "<html>Please sign in to the proxy</html>";

fn contents(name: &str) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(name.bytes().map(u64::from).sum());
    b"GGUF".iter().copied().chain((4..32_000).map(|_| random.u8(..))).collect()
}

fn serve(names: &[&str]) -> MockHub {
    MockHub::new(names.iter().map(|name| (name, contents(name))))
}

fn blob(hub: &MockHub, suffix: &str) -> PathBuf {
    fs::create_dir_all(hub.cached("blobs")).unwrap();
    hub.cached(&format!("blobs/{}{suffix}", etag(MODEL, &contents(MODEL))))
}

#[track_caller]
fn assert_fetches_whole(hub: &MockHub) {
    assert!(fs::read(hub.client().fetch("org/repo").unwrap()).unwrap() == contents(MODEL));
    assert!(fs::read(blob(hub, "")).unwrap() == contents(MODEL));
    assert!(!blob(hub, ".incomplete").exists());
}

#[test]
fn a_download_resumes_into_the_standard_cache_and_then_works_offline() {
    let parts = ["big #1/m-Q4_K_M-00001-of-00002.gguf", "big #1/m-Q4_K_M-00002-of-00002.gguf"];
    let hub = serve(&["README.md", "m-Q8_0.gguf", parts[0], parts[1]]);
    hub.tamper_downloads(|number, response| response.body.truncate(if number == 0 { 16_000 } else { usize::MAX }));
    let mut client = hub.client();
    client.token = Some("secret".into());
    let path = client.fetch("org/repo").unwrap();

    assert_eq!(path, hub.cached("snapshots/c1").join(parts[0]));
    assert!(fs::read(&path).unwrap() == contents(parts[0]));
    assert!(fs::read(hub.cached("blobs").join(etag(parts[1], &contents(parts[1])))).unwrap() == contents(parts[1]));
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), "c1");
    assert_eq!(hub.downloaded_bytes(), 2 * 32_000, "no byte comes twice");
    let requests = hub.requests();
    let sees_token = |it: &crate::support::hub::Request| it.header("authorization") == Some("Bearer secret");
    assert!(requests.iter().all(|it| sees_token(it) != it.path.starts_with("/storage/")), "only the hub sees it");

    client.offline = true;
    assert_eq!(client.fetch("org/repo:q4_k_m").unwrap(), path);
    assert_mentions(client.fetch("org/repo:Q8_0").unwrap_err(), &["HF_HUB_OFFLINE"]);
    fs::remove_file(hub.cached("snapshots/c1").join(parts[1])).unwrap();
    assert_mentions(client.fetch("org/repo").unwrap_err(), &["HF_HUB_OFFLINE"]);
    assert_eq!(hub.requests().len(), requests.len());
}

#[test]
fn a_wrong_answer_never_ends_up_in_a_blob() {
    let faults: [fn(&mut Response); 7] = [
        |response| *response = Response::new(200, PAGE),
        |response| *response = Response { status: 200, body: PAGE.into(), ..Response::default() },
        |response| response.body[100] ^= 1,
        |response| {
            *response = Response::new(206, &contents(MODEL)[..24_000]).with("content-range", "bytes 0-23999/32000")
        },
        // The range is as asked for, and the bytes are not.
        |response| response.body = contents(MODEL)[..24_000].into(),
        |response| *response = Response::new(200, contents(MODEL)),
        |response| *response = Response { status: 200, body: vec![7; 40_000], ..Response::default() },
    ];
    for fault in faults {
        let hub = serve(&[MODEL]);
        fs::write(blob(&hub, ".incomplete"), &contents(MODEL)[..8_000]).unwrap();
        hub.tamper_downloads(move |number, response| {
            if number == 0 {
                fault(response);
            }
        });
        assert_fetches_whole(&hub);
    }
}

#[test]
fn a_file_that_always_arrives_changed_is_refused_and_not_kept() {
    let hub = serve(&[MODEL]);
    hub.tamper_downloads(|_, response| response.body[100] ^= 1);
    assert_mentions(hub.client().fetch("org/repo").unwrap_err(), &["org/repo", MODEL, "wrong hash"]);
    assert_eq!(fs::read_dir(hub.cached("blobs")).unwrap().count(), 0);
    assert!(!hub.cached("refs/main").exists());
}

#[test]
fn what_another_client_left_damaged_is_fetched_again() {
    let mut holed = contents(MODEL);
    holed[1000..2000].fill(0);
    let longer = [contents(MODEL), vec![1]].concat();
    for suffix in [".incomplete", ""] {
        for damaged in [&holed[..9000], &holed, &longer, PAGE.as_bytes()] {
            let hub = serve(&[MODEL]);
            fs::write(blob(&hub, suffix), damaged).unwrap();
            assert_fetches_whole(&hub);
            // And again, now that a snapshot links to it.
            fs::write(blob(&hub, ""), damaged).unwrap();
            assert_fetches_whole(&hub);
        }
    }
}

#[test]
fn large_weights_are_hashed_before_their_first_use_and_measured_after() {
    let weights = [b"GGUF", &vec![9; 5 << 20][..]].concat();
    let hub = MockHub::new([(MODEL, weights.clone())]);
    let blob = hub.cached("blobs").join(etag(MODEL, &weights));
    fs::create_dir_all(hub.cached("blobs")).unwrap();
    let changed = [&weights[..weights.len() - 1], &[0]].concat();
    let after_a_page = [PAGE.as_bytes(), &weights[PAGE.len()..]].concat();
    for damaged in [&changed[..], &weights[..4_500_000], &after_a_page] {
        fs::write(&blob, damaged).unwrap();
        assert!(fs::read(hub.client().fetch("org/repo").unwrap()).unwrap() == weights);
    }
    hub.commit("c2", "README.md", b"new");
    assert_eq!(hub.client().fetch("org/repo").unwrap(), hub.cached("snapshots/c2").join(MODEL));
    assert_eq!(hub.downloaded_bytes(), 3 * weights.len());
}

#[test]
fn busy_and_broken_answers_are_tried_again() {
    let hub = serve(&[MODEL]);
    let mut seen = Vec::new();
    hub.tamper(move |request, response| {
        let key = (request.method.clone(), request.path.clone());
        match seen.iter().filter(|it| **it == key).count() {
            0 if request.is_download() => *response = Response::new(429, "").with("retry-after", 1),
            0 => *response = Response::new(503, ""),
            // More breaks than there are retries, but each gets further.
            _ if request.is_download() => response.body.truncate(4_000),
            _ => {}
        }
        seen.push(key);
    });
    assert_fetches_whole(&hub);

    let down = serve(&[MODEL]);
    down.tamper(|_, response| *response = Response::new(500, r#"{"error": "Out to lunch"}"#).with("retry-after", 0));
    assert_mentions(down.client().fetch("org/repo").unwrap_err(), &["500", "Out to lunch", "run again"]);
    assert_eq!(down.requests().len(), 6);
}

#[test]
fn a_cached_model_outlives_a_hub_that_stalls_or_is_gone() {
    let hub = serve(&[MODEL]);
    let mut client = hub.client();
    let path = client.fetch("org/repo").unwrap();
    // Only the short wait for a cached model can end these.
    client.timeout = std::time::Duration::from_secs(86_400);
    for method in ["GET", "HEAD"] {
        hub.tamper(move |request, response| response.stalls = request.method == method);
        assert_eq!(client.fetch("org/repo").unwrap(), path);
    }
    hub.tamper(|_, _| {});
    fs::write(hub.cached("refs/main"), "c9").unwrap();
    client.endpoint += "/gone";
    assert_eq!(client.fetch("org/repo").unwrap(), path);
}

#[test]
fn a_cache_that_cannot_be_written_outlives_a_new_commit() {
    let hub = serve(&[MODEL]);
    let path = hub.client().fetch("org/repo").unwrap();
    // Permissions would not stop root.
    let locks = hub.home.path().join("hub/.locks");
    fs::remove_dir_all(&locks).unwrap();
    fs::write(&locks, "").unwrap();
    assert_eq!(hub.client().fetch("org/repo").unwrap(), path);
    hub.commit("c2", MODEL, b"GGUF, but newer");
    assert_eq!(hub.client().fetch("org/repo").unwrap(), path);
    fs::remove_file(&locks).unwrap();
    assert_eq!(fs::read(hub.client().fetch("org/repo").unwrap()).unwrap(), b"GGUF, but newer");
}

#[test]
fn a_cache_that_cannot_be_written_may_lack_a_side_file_but_not_be_damaged() {
    let hub = serve(&["config.json", "generation_config.json", "model.safetensors"]);
    let folder = hub.client().fetch("org/repo").unwrap();
    let locks = hub.home.path().join("hub/.locks");
    fs::remove_dir_all(&locks).unwrap();
    fs::write(&locks, "").unwrap();
    fs::remove_file(folder.join("generation_config.json")).unwrap();
    assert_eq!(hub.client().fetch("org/repo").unwrap(), folder);
    fs::write(folder.join("model.safetensors"), PAGE).unwrap();
    assert_mentions(hub.client().fetch("org/repo").unwrap_err(), &[".locks"]);
}

#[test]
fn an_expired_token_does_not_block_a_public_model() {
    let hub = serve(&[MODEL]);
    hub.tamper(|request, response| {
        if request.header("authorization").is_some() {
            *response = Response::new(401, "").with("x-error-message", "The token is expired");
        }
    });
    let mut client = hub.client();
    client.token = Some("old".into());
    assert!(fs::read(client.fetch("org/repo").unwrap()).unwrap() == contents(MODEL));
    assert_mentions(
        client.fetch("org/private").unwrap_err(),
        &["Repository not found", "refused the token", "HF_TOKEN"],
    );
}

#[test]
fn a_token_follows_a_renamed_repository_and_goes_to_no_other_host() {
    let hub = serve(&[MODEL]);
    let storage = serve(&[MODEL]);
    let elsewhere = storage.endpoint.clone();
    hub.tamper(move |request, response| {
        if request.header("authorization") != Some("Bearer secret") {
            *response = Response::new(401, "").with("x-error-message", "This model is gated");
        } else if request.path.contains("org/old") {
            *response = Response::new(307, "").with("location", request.path.replace("org/old", "org/repo"));
        } else if response.status == 302 {
            response.headers.insert("location", format!("{elsewhere}{}", request.path));
        }
    });
    let mut client = hub.client();
    assert_mentions(client.fetch("org/old").unwrap_err(), &["401", "This model is gated", "HF_TOKEN"]);
    client.token = Some("secret".into());
    assert!(fs::read(client.fetch("org/old").unwrap()).unwrap() == contents(MODEL));
    assert!(storage.downloaded_bytes() > 0 && storage.requests().iter().all(|it| it.header("authorization").is_none()));
}

#[test]
fn a_file_over_50_gb_is_asked_for_in_ranges() {
    const LEN: usize = 60_000_000_000;
    let hub = serve(&[MODEL]);
    hub.tamper(|request, response| match request.header("range").and_then(|it| it.strip_prefix("bytes=")) {
        _ if response.status == 302 => drop(response.headers.insert("x-linked-size", LEN.to_string())),
        Some(range) if range.starts_with("0-") => {
            response.headers = [("content-range", format!("bytes {range}/{LEN}"))].into();
        }
        _ if request.is_download() => *response = Response::new(400, "").with("x-error-message", "Too large"),
        _ => {}
    });
    let mut client = hub.client();
    client.progress =
        Some(OnProgress::new(|it| if it.done > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }));
    assert!(matches!(client.fetch("org/repo"), Err(Error::Cancelled)));
    assert!(fs::metadata(blob(&hub, ".incomplete")).unwrap().len() > 0, "a later download resumes from it");
}

#[test]
fn a_mirror_whose_tags_are_no_hashes_works_and_is_not_resumed_blindly() {
    let hub = serve(&[MODEL]);
    hub.tamper(|_, response| {
        response.headers.retain(|name, _| !name.starts_with("x-linked"));
        response.headers.insert("etag", "W/\"tag-1\"".into());
    });
    fs::create_dir_all(hub.cached("blobs")).unwrap();
    fs::write(hub.cached("blobs/tag-1.incomplete"), PAGE).unwrap();
    assert!(fs::read(hub.client().fetch("org/repo").unwrap()).unwrap() == contents(MODEL));
}

#[test]
fn an_unknown_model_or_type_says_what_there_is() {
    let hub = serve(&["m-Q8_0.gguf", "m-UD-Q4_K_XL.gguf", "../m-F16.gguf"]);
    assert_mentions(hub.client().fetch("org/other").unwrap_err(), &["org/other", "404", "Repository not found"]);
    // The only F16 file would lie outside the cache.
    assert_mentions(hub.client().fetch("org/repo:F16").unwrap_err(), &["m-Q8_0.gguf"]);
    for (tag, file) in [("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"), ("m-Q8_0.gguf", "m-Q8_0.gguf")] {
        assert!(hub.client().fetch(&format!("org/repo:{tag}")).unwrap().ends_with(file));
    }
}

#[test]
fn paths_are_not_taken_for_hub_names() {
    assert!(is_model_name("org/repo-1.5") && is_model_name("org/repo:Q8_0"));
    for path in ["model", "models/m.gguf", "./m", "../m", "/a/b", "a/b/c", "a/"] {
        assert!(!is_model_name(path), "{path}");
    }
}
