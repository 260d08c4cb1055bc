//! Requests to the hub: the token, redirects, retries, and its error texts.

use std::{
    io::{self, BufReader, Read},
    ops::Range,
    path::{Component, Path},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::{
    Agent, Body,
    http::{Method, Request, Response},
    tls::{RootCerts, TlsConfig},
};

use super::{Hub, failed, is_plain};
use crate::{Error, Result, threads, units::MIB};

/// All that the hub gets, if the model is cached.
const HURRY: Duration = Duration::from_secs(3);
const RETRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const REDIRECTS: usize = 10;
const REQUESTS_AT_ONCE: usize = 8;
const MAX_LISTING_BYTES: u64 = 64 * MIB as u64;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

pub(super) struct Client {
    pub repository: String,
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    token_refused: AtomicBool,
    /// When to give up. A client that has one never retries.
    deadline: Option<Instant>,
}

#[derive(Clone)]
pub(super) struct RemoteFile {
    pub name: String,
    pub len: usize,
    /// The hash of the contents, and so the blob's name.
    pub etag: String,
    url: String,
}

pub(super) enum Failure {
    /// Another try may work, perhaps after a pause that the hub asked for.
    Passing {
        problem: String,
        pause: Option<Duration>,
    },
    Final(Error),
}

impl Failure {
    pub fn passing(problem: impl ToString) -> Self {
        Self::Passing { problem: problem.to_string(), pause: None }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl Client {
    pub fn new(hub: &Hub, repository: &str, in_a_hurry: bool) -> Self {
        let timeout = Some(hub.timeout);
        // The agent follows the proxy variables by itself.
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .max_redirects(0)
            .http_status_as_error(false);
        Self {
            repository: repository.to_owned(),
            agent: config.build().into(),
            endpoint: hub.endpoint.trim_end_matches('/').to_owned(),
            token: hub.token.clone(),
            token_refused: AtomicBool::new(false),
            deadline: in_a_hurry.then(|| Instant::now() + HURRY),
        }
    }

    /// The latest commit, and its files.
    pub fn list(&self) -> Result<(String, Vec<String>)> {
        #[derive(Deserialize)]
        struct Listing {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = format!("{}/api/models/{}/revision/main", self.endpoint, self.repository);
        let listing = self.retry(|| {
            let body = self.follow(Method::GET, &url, None, |_| false)?.into_body().into_reader();
            match serde_json::from_reader::<_, Listing>(BufReader::new(body.take(MAX_LISTING_BYTES))) {
                Ok(listing) if is_plain(&listing.sha) => Ok(listing),
                Err(error) if error.is_io() => Err(Failure::passing(error)),
                _ => Err(self.failed("the answer is not a list of files; check HF_ENDPOINT and any proxy").into()),
            }
        })?;
        let stays_inside = |name: &String| Path::new(name).components().all(|it| matches!(it, Component::Normal(_)));
        Ok((listing.sha, listing.siblings.into_iter().map(|it| it.rfilename).filter(stays_inside).collect()))
    }

    pub fn describe(&self, commit: &str, names: &[String]) -> Result<Vec<RemoteFile>> {
        let mut files = Vec::new();
        for names in names.chunks(REQUESTS_AT_ONCE) {
            files.extend(threads::each(names, |name| self.retry(|| self.describe_one(commit, name)))?);
        }
        Ok(files)
    }

    fn describe_one(&self, commit: &str, name: &str) -> Result<RemoteFile, Failure> {
        let url =
            format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.repository, utf8_percent_encode(name, ESCAPED));
        // For a large file the hub itself gives the hash, and then redirects to storage that does not.
        let mut linked_etag = None;
        let response = self.follow(Method::HEAD, &url, None, |response| {
            linked_etag = header(response, "x-linked-etag").map(str::to_owned).or(linked_etag.take());
            linked_etag.is_some() && header(response, "x-linked-size").is_some()
        })?;
        let etag = linked_etag.as_deref().or(header(&response, "etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"').to_owned();
        let len = header(&response, "x-linked-size").or(header(&response, "content-length"));
        match len.and_then(|len| len.parse().ok()) {
            Some(len) if is_plain(&etag) => Ok(RemoteFile { name: name.to_owned(), len, etag, url }),
            _ => Err(self
                .failed(format!("the hub gave no size or hash for {name}; check HF_ENDPOINT and any proxy"))
                .into()),
        }
    }

    /// Asks for some of a file's bytes. Returns those that will come, which are all of them if the server
    /// knows no ranges.
    pub fn get(&self, file: &RemoteFile, wanted: Range<usize>) -> Result<(Range<usize>, impl Read + use<>), Failure> {
        let range = (wanted != (0..file.len)).then(|| format!("bytes={}-{}", wanted.start, wanted.end - 1));
        let response = self.follow(Method::GET, &file.url, range.as_deref(), |_| false)?;
        let coming = match response.status().as_u16() {
            206 => content_range(&response, file.len).filter(|coming| coming.start == wanted.start),
            _ => Some(0..file.len),
        };
        let stated = response.body().content_length();
        match coming.filter(|coming| stated.is_none_or(|len| len as usize == coming.len())) {
            Some(coming) => Ok((coming, response.into_body().into_reader())),
            None => Err(Failure::passing(format!("the answer is not the bytes of {} that were asked for", file.name))),
        }
    }

    pub fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        let mut failures = 0;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => self.back_off(failure, &mut failures, || Ok(()))?,
            }
        }
    }

    /// Waits before another try, or returns the error if there is to be none. `meanwhile` may cancel.
    pub fn back_off(&self, failure: Failure, failures: &mut u32, meanwhile: impl Fn() -> Result<()>) -> Result<()> {
        let (problem, pause) = match failure {
            Failure::Final(error) => return Err(error),
            Failure::Passing { problem, pause } => (problem, pause.unwrap_or(FIRST_PAUSE * (1 << *failures))),
        };
        if *failures == RETRIES || self.deadline.is_some() || pause > LONGEST_PAUSE {
            return Err(self.failed(format!("{problem}; check the connection and any proxy, and run again to resume")));
        }
        *failures += 1;
        tracing::info!("{problem}; trying again in {:.1} s", pause.as_secs_f32());
        let end = Instant::now() + pause;
        while Instant::now() < end {
            meanwhile()?;
            thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    pub fn failed(&self, problem: impl ToString) -> Error {
        failed(&self.repository, problem)
    }

    /// Follows redirects, until an answer is none or `suffices`.
    fn follow(
        &self,
        method: Method,
        url: &str,
        range: Option<&str>,
        mut suffices: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let mut url = url.to_owned();
        for _ in 0..=REDIRECTS {
            let token = self.token.as_deref().filter(|_| self.is_hubs_own(&url) && !self.token_refused.load(Relaxed));
            let response = self.send(method.clone(), &url, range, token)?;
            match response.status().as_u16() {
                // The hub refuses an expired token even for a model that needs none.
                401 if token.is_some() => self.token_refused.store(true, Relaxed),
                400.. => return Err(self.refusal(response)),
                status => match (suffices(&response), status, header(&response, "location")) {
                    (false, 300.., Some(location)) => url = resolve(&url, location),
                    _ => return Ok(response),
                },
            }
        }
        Err(self.failed("the hub redirects without end; check HF_ENDPOINT and any proxy").into())
    }

    /// Storage never sees the token.
    fn is_hubs_own(&self, url: &str) -> bool {
        let path = url.strip_prefix(&self.endpoint).filter(|path| path.starts_with('/'));
        path.is_some_and(|path| path.starts_with("/api/") || path.contains("/resolve/"))
    }

    fn send(
        &self,
        method: Method,
        url: &str,
        range: Option<&str>,
        token: Option<&str>,
    ) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder().method(method).uri(url).header("Accept-Encoding", "identity");
        if let Some(range) = range {
            request = request.header("Range", range);
        }
        if let Some(token) = token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let request =
            request.body(()).map_err(|error| self.failed(format!("{error}; check HF_ENDPOINT and HF_TOKEN")))?;
        let time_left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let request = self.agent.configure_request(request).timeout_global(time_left).build();
        self.agent.run(request).map_err(|error| match error {
            // An unknown host or a bad certificate stays so.
            ureq::Error::Io(ref cause) if is_interruption(cause) => Failure::passing(error),
            ureq::Error::Timeout(_) | ureq::Error::ConnectionFailed | ureq::Error::Protocol(_) => {
                Failure::passing(error)
            }
            _ => self.failed(format!("{error}; check the connection and any proxy")).into(),
        })
    }

    fn refusal(&self, mut response: Response<Body>) -> Failure {
        let status = response.status().as_u16();
        let text = header(&response, "x-error-message").map(str::to_owned).or_else(|| {
            let body: serde_json::Value =
                serde_json::from_reader(response.body_mut().as_reader().take(1 << 16)).ok()?;
            body["error"].as_str().map(str::to_owned)
        });
        let problem = format!("the hub answered {status}{}", text.map(|text| format!(" ({text})")).unwrap_or_default());
        let remedy = match status {
            408 | 429 | 500.. => {
                let pause = header(&response, "retry-after").and_then(|it| it.parse().ok()).map(Duration::from_secs);
                return Failure::Passing { problem, pause };
            }
            _ if self.token_refused.load(Relaxed) => ", and refused the token; check the name, and renew HF_TOKEN",
            401 | 403 | 404 => {
                ", and there is no such local path; check the name, or set HF_TOKEN if the model is gated"
            }
            _ => "; check HF_ENDPOINT and any proxy",
        };
        self.failed(problem + remedy).into()
    }
}

fn is_interruption(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(
        error.kind(),
        BrokenPipe | ConnectionAborted | ConnectionRefused | ConnectionReset | TimedOut | UnexpectedEof
    )
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `bytes FIRST-LAST/LEN`, if it lies in a file of this length.
fn content_range(response: &Response<Body>, len: usize) -> Option<Range<usize>> {
    let range = header(response, "content-range")?.strip_prefix("bytes ")?.strip_suffix(&format!("/{len}"))?;
    let (first, last) = range.split_once('-')?;
    let first: usize = first.parse().ok()?;
    let last: usize = last.parse().ok()?;
    (first <= last && last < len).then(|| first..last + 1)
}

/// Where a redirect leads. The hub's own are paths.
fn resolve(url: &str, location: &str) -> String {
    // What the location takes from the URL ends with one of its slashes.
    let kept = match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => Some(0),
        _ if location.starts_with("//") => url.find('/'),
        _ if location.starts_with('/') => url.match_indices('/').nth(2).map(|(at, _)| at),
        _ => url.rfind('/').map(|at| at + 1),
    };
    format!("{}{location}", &url[..kept.unwrap_or(url.len())])
}
