//! Downloads models from the Hugging Face hub, into the cache that its other clients use.

use std::{
    env, fs,
    io::{self, Read, Write},
    path::{Component, Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use ureq::{
    Agent, Body, RequestBuilder,
    http::Response,
    tls::{RootCerts, TlsConfig},
    typestate::WithoutBody,
};

use super::disk::part_names;
use crate::{Error, OnProgress, Result, error::require, host::os};

/// What a safetensors model needs beside its weights.
const SIDE_FILES: &[&str] = &[
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "model.safetensors.index.json",
];

/// Where models come from, and where they are kept. The defaults follow the `HF_*` variables.
#[derive(Clone)]
#[non_exhaustive]
pub struct Hub {
    /// `HF_ENDPOINT`, or else `https://huggingface.co`.
    pub endpoint: String,
    /// `HF_HUB_CACHE`, or else `hub` in `HF_HOME`, which is `~/.cache/huggingface` by default.
    pub cache: PathBuf,
    /// `HF_TOKEN`, or else the one that `hf auth login` saved.
    pub token: Option<String>,
    /// `HF_HUB_OFFLINE`: use only what is cached.
    pub offline: bool,
    /// Hears how far a download is, and can cancel it. A later one resumes.
    pub progress: Option<OnProgress>,
}

opaque_debug!(Hub);

impl Default for Hub {
    fn default() -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            token: token.map(|token| token.trim().to_owned()),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|it| ["1", "true", "yes", "on"].contains(&&*it.to_lowercase())),
            progress: None,
        }
    }
}

/// Whether `name` has the form `org/repo`, or `org/repo:TYPE`.
pub fn is_model_name(name: &str) -> bool {
    let repository = name.split_once(':').map_or(name, |(repository, _)| repository);
    let is_file = [".gguf", ".safetensors"].iter().any(|extension| repository.ends_with(extension));
    !is_file && repository.split_once('/').is_some_and(|(owner, model)| is_plain(owner) && is_plain(model))
}

/// Whether a word is safe as a file name and in a URL.
fn is_plain(word: &str) -> bool {
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    !word.is_empty() && !word.starts_with('.') && word.chars().all(allowed)
}

impl Hub {
    /// Downloads whatever is missing of `org/repo`, or of its GGUF `org/repo:Q4_K_M`, and returns a
    /// path to load. If the hub cannot be reached, a cached copy is used.
    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        require!(is_model_name(name), "{name:?} is not a hub name; write it like org/repo or org/repo:Q4_K_M");
        let (repository, kind) =
            name.split_once(':').map_or((name, None), |(repository, kind)| (repository, Some(kind)));
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let patience = Some(Duration::from_secs(30));
        let config = Agent::config_builder()
            .tls_config(tls)
            .timeout_connect(patience)
            .timeout_per_read(patience.map(|it| it * 10))
            .timeout_recv_response(patience.map(|it| it * 10));
        let folder = self.cache.join(format!("models--{}", repository.replace('/', "--")));
        let it = Repository {
            hub: self,
            agent: config.http_status_as_error(false).build().into(),
            name: repository,
            kind,
            folder,
        };
        match it.listing() {
            Ok(listing) => it.download(&listing),
            Err(error) => it.cached().ok_or(error),
        }
    }
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

struct Repository<'a> {
    hub: &'a Hub,
    agent: Agent,
    name: &'a str,
    kind: Option<&'a str>,
    folder: PathBuf,
}

/// A file to download. The cache names its contents by `tag`.
struct Remote {
    url: String,
    link: PathBuf,
    tag: String,
    len: usize,
}

impl Repository<'_> {
    fn failed(&self, problem: impl ToString) -> Error {
        Error::Download { repository: self.name.to_owned(), problem: problem.to_string() }
    }

    fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.hub.endpoint.trim_end_matches('/'))
    }

    /// The client drops the token when it is redirected.
    fn call(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.hub.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.call().map_err(|error| self.failed(format!("{error}; check the connection")))?;
        match response.status().as_u16() {
            200..=399 => Ok(response),
            status @ (401 | 403 | 404) => Err(self.failed(format!(
                "the hub answered {status}, and there is no such local path; check the name, or set HF_TOKEN if the model is gated"
            ))),
            status => Err(self.failed(format!("the hub answered {status}; try again later"))),
        }
    }

    fn listing(&self) -> Result<Listing> {
        if self.hub.offline {
            return Err(self.failed("it is not in the cache, and HF_HUB_OFFLINE is set"));
        }
        let response = self.call(self.agent.get(self.url(&format!("api/models/{}/revision/main", self.name))))?;
        let listing = serde_json::from_reader::<_, Listing>(io::BufReader::new(response.into_body().into_reader()));
        listing
            .ok()
            .filter(|it| is_plain(&it.sha))
            .ok_or_else(|| self.failed("the answer is not a list of files; check HF_ENDPOINT"))
    }

    /// The files to fetch, and the one of them to load; none means the folder.
    fn choose(&self, files: &[String]) -> Result<(Vec<String>, Option<String>)> {
        let is_weights =
            |name: &&String| name.starts_with("model") && name.ends_with(".safetensors") && !name.contains('/');
        if self.kind.is_none() && files.iter().any(|name| is_weights(&name)) {
            let wanted = files.iter().filter(|name| is_weights(name) || SIDE_FILES.contains(&name.as_str()));
            return Ok((wanted.cloned().collect(), None));
        }
        let is_model =
            |name: &&String| name.ends_with(".gguf") && !name.contains("mmproj") && part_names(name)[0] == **name;
        let models = Vec::from_iter(files.iter().filter(is_model));
        let kind = self.kind.unwrap_or("Q4_K_M").to_lowercase();
        let is_kind = |word: &str| word.strip_suffix(&kind).is_some_and(|rest| rest.is_empty() || rest.ends_with('_'));
        let has_kind = |name: &&&String| name.to_lowercase().split(['-', '.', '/']).any(is_kind);
        let only = models.first().filter(|_| self.kind.is_none() && models.len() == 1);
        match models.iter().filter(has_kind).min_by_key(|name| name.len()).or(only) {
            Some(&first) => Ok((part_names(first), Some(first.clone()))),
            None if models.is_empty() => Err(self.failed("it has no such GGUF or safetensors weights; check the name")),
            None => {
                Err(self.failed(format!("name the type of one of its files, as in {}:Q8_0: {models:?}", self.name)))
            }
        }
    }

    /// The last snapshot that has the model: another type may have been fetched from a later one.
    /// Loading reports any file that it lacks.
    fn cached(&self) -> Option<PathBuf> {
        let snapshots = self.folder.join("snapshots");
        let main = fs::read_to_string(self.folder.join("refs/main")).map(|commit| snapshots.join(commit.trim())).ok();
        let mut all = Vec::from_iter(fs::read_dir(&snapshots).ok()?.flatten().map(|entry| entry.path()));
        all.sort_by_cached_key(|path| path.metadata().and_then(|it| it.modified()).ok());
        main.into_iter().chain(all.into_iter().rev()).find_map(|snapshot| {
            let (_, file) = self.choose(&files_under(&snapshot, "")).ok()?;
            Some(snapshot.join(file.unwrap_or_default()))
        })
    }

    fn download(&self, listing: &Listing) -> Result<PathBuf> {
        let snapshot = self.folder.join("snapshots").join(&listing.sha);
        let stays_inside =
            |name: &String| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        let files = Vec::from_iter(listing.siblings.iter().map(|it| it.rfilename.clone()).filter(stays_inside));
        let (wanted, file) = self.choose(&files)?;
        let missing = wanted.iter().filter(|name| !snapshot.join(name).exists());
        let missing = missing.map(|name| self.describe(&listing.sha, name, &snapshot)).collect::<Result<Vec<_>>>()?;
        let (mut done, total) = (0, missing.iter().map(|remote| remote.len).sum());
        for remote in &missing {
            self.fetch_file(remote, |bytes| {
                self.hub.progress.as_ref().map_or(Ok(()), |it| it.report(done + bytes, total))
            })?;
            done += remote.len;
        }
        // A cache that is complete may be read-only.
        let reference = self.folder.join("refs/main");
        if fs::read_to_string(&reference).ok().as_ref() != Some(&listing.sha) {
            with_folder(&reference, |path| fs::write(path, &listing.sha))?;
        }
        Ok(snapshot.join(file.unwrap_or_default()))
    }

    fn describe(&self, commit: &str, name: &str, snapshot: &Path) -> Result<Remote> {
        let url = self.url(&format!("{}/resolve/{commit}/{}", self.name, name.replace(' ', "%20")));
        let head = |redirects| self.call(self.agent.head(&url).config().max_redirects(redirects).build());
        let header = |response: &Response<Body>, name: &str| {
            Some(response.headers().get(name)?.to_str().ok()?.trim_start_matches("W/").trim_matches('"').to_owned())
        };
        // For a large file the hub itself gives the hash, and then redirects to storage that does not.
        let first = head(0)?;
        let linked = header(&first, "x-linked-etag").zip(header(&first, "x-linked-size"));
        let (tag, len) = match linked {
            Some(both) => both,
            None => {
                let last = if first.status().is_redirection() { head(10)? } else { first };
                header(&last, "etag").zip(header(&last, "content-length")).unwrap_or_default()
            }
        };
        let len = len.parse().ok().filter(|_| is_plain(&tag));
        let len =
            len.ok_or_else(|| self.failed(format!("the hub gave no size or hash for {name}; check HF_ENDPOINT")))?;
        Ok(Remote { url, link: snapshot.join(name), tag, len })
    }

    fn fetch_file(&self, remote: &Remote, report: impl Fn(usize) -> Result<()>) -> Result<()> {
        let blob = self.folder.join("blobs").join(&remote.tag);
        let lock = self
            .hub
            .cache
            .join(".locks")
            .join(self.folder.file_name().unwrap_or_default())
            .join(format!("{}.lock", remote.tag));
        let locked = with_folder(&lock, |path| fs::File::create(path))?;
        // Another client may hold it for a whole download, so the caller gets to cancel.
        while let Err(error) = locked.try_lock() {
            if let fs::TryLockError::Error(error) = error {
                return Err(Error::io(lock.display(), error));
            }
            report(0)?;
            std::thread::sleep(Duration::from_millis(100));
        }
        if !blob.exists() {
            let draft = blob.with_file_name(format!("{}.incomplete", remote.tag));
            self.resume(remote, &draft, report)?;
            with_folder(&blob, |blob| fs::rename(&draft, blob))?;
        }
        let depth = remote.link.strip_prefix(&self.folder).map_or(0, |inside| inside.components().count() - 1);
        let relative = Path::new(&"../".repeat(depth)).join("blobs").join(&remote.tag);
        with_folder(&remote.link, |link| {
            // Another process may have made it meanwhile; a link to a deleted blob comes right by itself.
            if link.exists() { Ok(()) } else { os::link(&relative, &blob, link) }
        })
    }

    fn resume(&self, remote: &Remote, draft: &Path, report: impl Fn(usize) -> Result<()>) -> Result<()> {
        let unwritable = |error| Error::io(draft.display(), error);
        let mut file = with_folder(draft, |path| fs::File::options().create(true).append(true).open(path))?;
        let mut have =
            Some(file.metadata().map_err(unwritable)?.len() as usize).filter(|&have| have < remote.len).unwrap_or(0);
        let request = self.agent.get(&remote.url);
        let response = self.call(if have > 0 { request.header("Range", format!("bytes={have}-")) } else { request })?;
        if response.status() != 206 {
            have = 0;
        }
        file.set_len(have as u64).map_err(unwritable)?;
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 16]);
        while have < remote.len {
            report(have)?;
            let count = body.read(&mut buffer).ok().filter(|&count| count > 0 && have + count <= remote.len);
            let broken =
                || self.failed(format!("the connection broke at byte {have} of {}; run again to resume", remote.len));
            let count = count.ok_or_else(broken)?;
            file.write_all(&buffer[..count]).map_err(unwritable)?;
            have += count;
        }
        report(have)
    }
}

/// Runs `action` on a path once its folder exists.
fn with_folder<T>(path: &Path, action: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| action(path))
        .map_err(|error| Error::io(path.display(), error))
}

/// The files below a folder, as the hub names them.
fn files_under(folder: &Path, prefix: &str) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().flat_map(|entry| {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files_under(&entry.path(), &format!("{name}/"))
        } else {
            vec![name]
        }
    });
    entries.collect()
}
