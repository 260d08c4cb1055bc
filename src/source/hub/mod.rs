//! Downloads models from the Hugging Face hub, into the cache that its other clients use.

mod cache;
mod choice;
mod client;
mod digest;
mod download;
mod preview;

use std::{
    env, fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use self::{
    cache::Repository,
    client::{Client, RemoteFile},
};
use crate::{Error, OnProgress, Result, Source, error::require};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Where models come from, and where they are kept. The defaults follow the `HF_*` variables.
#[derive(Clone)]
#[non_exhaustive]
pub struct Hub {
    /// `HF_ENDPOINT`, or else `https://huggingface.co`.
    pub endpoint: String,
    /// `HF_HUB_CACHE`, or else `hub` in `HF_HOME`, which is `~/.cache/huggingface` by default.
    pub cache: PathBuf,
    /// `HF_TOKEN`, or else the file `HF_TOKEN_PATH`, or else the one that `hf auth login` saved.
    pub token: Option<String>,
    /// `HF_HUB_OFFLINE`: use only what is cached.
    pub offline: bool,
    /// How long a silent connection is waited for: `HF_HUB_DOWNLOAD_TIMEOUT` seconds, or else 30.
    /// For a model that is cached, the hub gets at most 3.
    pub timeout: Duration,
    /// Hears how far a download is, and can cancel it. A later one resumes.
    pub progress: Option<OnProgress>,
}

opaque_debug!(Hub, HubModel);

impl Default for Hub {
    fn default() -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok());
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|it| it.parse::<u32>().ok()).filter(|&it| it > 0);
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|it| ["1", "true", "yes", "on"].contains(&&*it.to_lowercase())),
            timeout: seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.into())),
            progress: None,
        }
    }
}

/// Whether `name` has the form `org/repo`, `org/repo:TYPE` or `org/repo:FILE.gguf`.
pub fn is_model_name(name: &str) -> bool {
    let (repository, _) = repository_and_tag(name);
    let is_file = [".gguf", ".safetensors"].iter().any(|extension| repository.ends_with(extension));
    !is_file && repository.split_once('/').is_some_and(|(owner, model)| is_plain(owner) && is_plain(model))
}

fn repository_and_tag(name: &str) -> (&str, Option<&str>) {
    name.split_once(':').map_or((name, None), |(repository, tag)| (repository, Some(tag)))
}

/// Whether a word is safe as a file name and in a URL.
fn is_plain(word: &str) -> bool {
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    !word.is_empty() && !word.starts_with('.') && word.chars().all(allowed)
}

fn failed(repository: &str, problem: impl ToString) -> Error {
    Error::Download { repository: repository.to_owned(), problem: problem.to_string() }
}

impl Hub {
    /// Downloads whatever is missing of `org/repo`, or of its GGUF `org/repo:Q4_K_M`, and returns a
    /// path to load. If the hub cannot be reached, a cached copy is used.
    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        self.find(name)?.download()
    }

    /// Asks which files a name stands for, and downloads none.
    pub fn find(&self, name: &str) -> Result<HubModel> {
        require!(is_model_name(name), "{name:?} is not a hub name; write it like org/repo or org/repo:Q4_K_M");
        let (name, tag) = repository_and_tag(name);
        let repository = Repository::new(&self.cache, name);
        let cached = repository.find(tag);
        let latest = match self.offline {
            true => Err(failed(name, "it is not in the cache, and HF_HUB_OFFLINE is set")),
            false => Revision::latest(&Client::new(self, name, cached.is_some()), tag),
        };
        let state = match (latest, cached) {
            (Ok(latest), cached) => State::Listed { latest, cached },
            (Err(error), Some(path)) => {
                tracing::info!("using the cached copy; {error}");
                State::CachedOnly(path)
            }
            (Err(error), None) => return Err(error),
        };
        let client = Arc::new(Client::new(self, name, false));
        Ok(HubModel { client, repository, progress: self.progress.clone(), state })
    }
}

/// A model that the hub or the cache has. Made by [`Hub::find`].
pub struct HubModel {
    client: Arc<Client>,
    repository: Repository,
    progress: Option<OnProgress>,
    state: State,
}

enum State {
    CachedOnly(PathBuf),
    /// What is cached may be of an earlier revision.
    Listed {
        latest: Revision,
        cached: Option<PathBuf>,
    },
}

/// A model's files at one commit.
struct Revision {
    commit: String,
    files: Vec<RemoteFile>,
    /// The file to load. Empty for the folder.
    entry: String,
}

impl Revision {
    fn latest(client: &Client, tag: Option<&str>) -> Result<Self> {
        let (commit, names) = client.list()?;
        let choice = choice::choose(&client.repository, &names, tag)?;
        let files = client.describe(&commit, &choice.files)?;
        Ok(Self { commit, files, entry: choice.entry })
    }
}

impl HubModel {
    /// Whether the cache has a copy, of this revision or an earlier one.
    pub fn is_cached(&self) -> bool {
        !matches!(self.state, State::Listed { cached: None, .. })
    }

    /// A source for [`ModelFile::open`](crate::ModelFile::open) that fetches only what is read of it, and
    /// stores nothing. It can be planned, and has its tokenizer. It cannot be loaded.
    pub fn preview(&self) -> Result<Source> {
        match &self.state {
            State::CachedOnly(path) => Ok(Source::path(path)),
            State::Listed { latest, .. } => preview::source(&self.client, &self.repository, latest),
        }
    }

    /// Downloads whatever is missing or damaged, and returns a path to load.
    pub fn download(&self) -> Result<PathBuf> {
        let (latest, cached) = match &self.state {
            State::CachedOnly(path) => return Ok(path.clone()),
            State::Listed { latest, cached } => (latest, cached),
        };
        let snapshot = self.repository.snapshot(&latest.commit);
        let is_damaged = |file: &RemoteFile| {
            let path = snapshot.join(&file.name);
            path.exists() && !cache::looks_whole(&path, file)
        };
        let is_usable = |cached: &Path| !cached.starts_with(&snapshot) || !latest.files.iter().any(is_damaged);
        match (download::revision(self, latest), cached) {
            (Ok(()), _) => Ok(snapshot.join(&latest.entry)),
            (Err(error), Some(cached)) if !matches!(error, Error::Cancelled) && is_usable(cached) => {
                tracing::warn!(
                    "the cached copy of {} is used, since it cannot be updated: {error}",
                    self.client.repository
                );
                Ok(cached.clone())
            }
            (Err(error), _) => Err(error),
        }
    }
}
