//! The flags that choose where drafts come from.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::ValueEnum;
use vkinfer::{DraftStats, EngineOptions, LoadOptions, Model, ModelFile, Speculation, internal};

use crate::{args, model_name::ModelName, terminal};

#[derive(clap::Args, Clone)]
pub struct DraftArgs {
    /// What guesses the next few tokens, which one pass then checks; auto takes whatever the model has
    #[arg(long, value_name = "KIND", value_delimiter = ',', default_value = "auto", help_heading = "Drafts")]
    spec_type: Vec<Kind>,
    /// A smaller model with the same vocabulary, or a file with the model's prediction block
    #[arg(long, visible_alias = "spec-draft-model", aliases = ["spec-draft-hf", "hf-repo-draft"], value_name = "MODEL", help_heading = "Drafts")]
    model_draft: Option<PathBuf>,
    /// The most tokens in a draft; each is as long as pays [default: 15, the limit]
    #[arg(long, aliases = ["draft", "draft-n", "draft-max"], value_name = "N", help_heading = "Drafts")]
    spec_draft_n_max: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    #[value(alias = "draft-simple")]
    Auto,
    None,
    #[value(aliases = ["ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"])]
    Ngram,
    #[value(alias = "draft-mtp")]
    Mtp,
}

impl DraftArgs {
    fn speculation(&self) -> Speculation {
        let has = |kind: Kind| self.spec_type.contains(&kind);
        match (has(Kind::Ngram), has(Kind::Mtp)) {
            _ if self.spec_draft_n_max == Some(0) => Speculation::None,
            _ if has(Kind::Auto) => Speculation::Auto,
            (true, true) => Speculation::Auto,
            (true, false) => Speculation::Ngram,
            (false, true) => Speculation::Mtp,
            (false, false) => Speculation::None,
        }
    }

    /// Whether a flag names drafts that the defaults do not.
    pub fn are_asked_for(&self) -> bool {
        self.model_draft.is_some() || matches!(self.speculation(), Speculation::Ngram | Speculation::Mtp)
    }

    /// Gives `file` its draft model, or else a prediction block that lies beside it, and has `options` plan for both.
    pub fn apply(&self, name: &ModelName, file: &mut ModelFile, options: &mut LoadOptions) -> Result<()> {
        options.for_engine = true;
        options.speculation = self.speculation();
        let takes_model = matches!(options.speculation, Speculation::Auto | Speculation::Mtp);
        match &self.model_draft {
            Some(draft) if takes_model => file.set_draft(name.other(draft).path()?)?,
            Some(_) => terminal::note("--model-draft matters only with --spec-type auto or mtp"),
            None if takes_model => {
                let mut siblings = name.local_file().map(blocks_beside).unwrap_or_default().into_iter();
                if let Some(path) = siblings.find(|path| internal::adopt_block(file, path)) {
                    tracing::info!("the prediction block is that of {}", path.display());
                }
            }
            None => {}
        }
        Ok(())
    }

    /// Loads the model for an engine, together with what drafts for it.
    pub fn load(&self, name: &ModelName, mut file: ModelFile, mut options: LoadOptions) -> Result<Model> {
        self.apply(name, &mut file, &mut options)?;
        args::load(file, options)
    }

    pub fn engine_options(&self) -> EngineOptions {
        let mut options = EngineOptions::default();
        options.longest_draft = self.spec_draft_n_max.unwrap_or(options.longest_draft);
        options
    }
}

/// The files named `mtp-*.gguf` beside a model's, those with the most of its name first.
fn blocks_beside(model: &Path) -> Vec<PathBuf> {
    let name = model.file_name().unwrap_or_default().to_string_lossy();
    let folder = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let found = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| {
        let sibling = entry.file_name().into_string().ok()?;
        let rest = sibling.strip_prefix("mtp-")?.strip_suffix(".gguf")?;
        let shared = rest.chars().zip(name.chars()).take_while(|(a, b)| a == b).count();
        Some((std::cmp::Reverse(shared), entry.path())).filter(|(_, path)| path.is_file())
    });
    let mut found = Vec::from_iter(found);
    found.sort();
    found.into_iter().map(|(_, path)| path).collect()
}

/// As in `2.10 tokens a pass, 64% of 120 drafted tokens right`.
pub fn describe(stats: &DraftStats) -> String {
    let tokens = format!("{:.2} tokens a pass", stats.tokens_a_pass().unwrap_or(1.0));
    match stats.acceptance() {
        Some(share) => format!("{tokens}, {:.0}% of {} drafted tokens right", 100.0 * share, stats.drafted),
        None => format!("{tokens}, none drafted"),
    }
}
