//! The flags that name a model, and the way from a name to its bytes.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use vkinfer::{
    Source, Tokenizer,
    hub::{self, Hub, HubModel},
};

use crate::terminal;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(clap::Args, Clone)]
pub struct ModelName {
    /// A GGUF file, a folder, a hub name (org/repo, org/repo:Q4_K_M), or - for standard input
    #[arg(short, long, default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// How to cut text into words, for a GGUF whose name for that is unknown, wrong or missing
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(Tokenizer::pre_tokenizers()), hide_possible_values = true)]
    pub pre_tokenizer: Option<String>,
    /// A hub name, even if a local path is spelt the same
    #[arg(long, value_name = "ORG/REPO[:TYPE]", conflicts_with = "model", value_parser = hub_name, help_heading = "Downloads")]
    hf_repo: Option<String>,
    /// This file of that repository
    #[arg(long, value_name = "FILE", requires = "hf_repo", help_heading = "Downloads")]
    hf_file: Option<String>,
    /// [default: HF_TOKEN, or the one that `hf auth login` saved]
    #[arg(long, value_name = "TOKEN", help_heading = "Downloads")]
    hf_token: Option<String>,
    /// Use only what is cached
    #[arg(long, help_heading = "Downloads")]
    offline: bool,
}

fn hub_name(name: &str) -> Result<String, &'static str> {
    hub::is_model_name(name).then(|| name.to_owned()).ok_or("write it like org/repo or org/repo:Q4_K_M")
}

impl ModelName {
    pub fn is_stdin(&self) -> bool {
        self.model == Path::new("-")
    }

    /// What clients call it. It says nothing of the folders above a file.
    #[cfg(feature = "server")]
    pub fn short_name(&self) -> String {
        match self.model.file_name() {
            Some(name) if self.hf_repo.is_none() && self.model.exists() => {
                name.to_string_lossy().trim_end_matches(".gguf").to_owned()
            }
            _ => self.hf_repo.clone().unwrap_or_else(|| self.model.display().to_string()),
        }
    }

    /// The same flags, for a model that has already been found.
    pub fn at(&self, path: &Path) -> Self {
        Self { model: path.to_owned(), hf_repo: None, ..self.clone() }
    }

    /// The same flags for downloads, with another path or hub name.
    pub fn other(&self, name: &Path) -> Self {
        Self { hf_file: None, ..self.at(name) }
    }

    /// The path, if it names a file.
    pub fn local_file(&self) -> Option<&Path> {
        (self.hf_repo.is_none() && self.model.is_file()).then_some(&self.model)
    }

    /// `None` for a local model.
    pub fn on_hub(&self) -> Result<Option<HubModel>> {
        let name = match (&self.hf_repo, &self.hf_file) {
            (Some(name), Some(file)) => format!("{}:{file}", name.split(':').next().unwrap_or(name)),
            (Some(name), None) => name.clone(),
            (None, _) => match self.model.to_str() {
                Some(name) if !self.model.exists() && hub::is_model_name(name) => name.to_owned(),
                _ => return Ok(None),
            },
        };
        let mut hub = Hub::default();
        hub.progress = Some(terminal::progress_bar("downloading"));
        hub.token = self.hf_token.clone().or(hub.token);
        hub.offline |= self.offline;
        Ok(Some(hub.find(&name)?))
    }

    /// The path or the pipe, if the model is not on the hub.
    pub fn local_source(&self) -> Result<Source> {
        if !self.is_stdin() {
            return Ok(Source::path(&self.model));
        }
        ensure!(!io::stdin().is_terminal(), "-m - reads the model from standard input; pipe a GGUF into it");
        Ok(Source::stream(io::stdin()))
    }

    /// For the header and the tokenizer: no weights are downloaded.
    pub fn header_source(&self) -> Result<Source> {
        self.on_hub()?.map_or_else(|| self.local_source(), |model| Ok(model.preview()?))
    }

    /// The local path, after a download if that is what it takes. A model that cannot run is not downloaded.
    pub fn path(&self) -> Result<PathBuf> {
        ensure!(!self.is_stdin(), "this command needs a file, not standard input");
        let Some(model) = self.on_hub()? else { return Ok(self.model.clone()) };
        if !model.is_cached() {
            vkinfer::ModelFile::open(model.preview()?)?;
        }
        Ok(model.download()?)
    }
}
