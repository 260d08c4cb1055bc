//! Which of a repository's files a name stands for.

use super::failed;
use crate::{
    Result,
    source::{disk::part_names, folder::SETTINGS_FILES},
};

const DEFAULT_TAG: &str = "Q4_K_M";

/// Words in the names of GGUF files that accompany a model: drafts, prediction blocks, adapters and the like.
const SIDE_WORDS: &[&str] =
    &["adapter", "dflash", "draft", "eagle", "eagle3", "lora", "mtp", "projector", "vocab", "vocoder"];

pub(super) struct Choice {
    /// The weights come last, so that a snapshot which has them has everything.
    pub files: Vec<String>,
    /// The file to load. Empty for the folder.
    pub entry: String,
}

pub(super) fn choose(repository: &str, files: &[String], tag: Option<&str>) -> Result<Choice> {
    let is_weights =
        |name: &&String| name.starts_with("model") && name.ends_with(".safetensors") && !name.contains('/');
    if tag.is_none() && files.iter().any(|name| is_weights(&name)) {
        let settings = files.iter().filter(|name| SETTINGS_FILES.contains(&name.as_str()));
        let files = settings.chain(files.iter().filter(is_weights)).cloned().collect();
        return Ok(Choice { files, entry: String::new() });
    }
    let ggufs = Vec::from_iter(files.iter().map(String::as_str).filter(|name| name.ends_with(".gguf")));
    let models = models(repository, &ggufs);
    // The shortest name has no more words than were asked for: Q4_K_XL, and not UD-Q4_K_XL.
    let tagged = |tag: &str| models.iter().filter(|name| has_tag(name, tag)).min_by_key(|name| name.len());
    let found = match tag {
        // llama.cpp and ollama write `latest` for no tag.
        None | Some("latest") => tagged(DEFAULT_TAG).or(models.first().filter(|_| models.len() == 1)),
        Some(file) if file.to_lowercase().ends_with(".gguf") => {
            let in_any_folder = |name: &&&str| name.rsplit('/').next().is_some_and(|it| it.eq_ignore_ascii_case(file));
            ggufs.iter().find(|name| name.eq_ignore_ascii_case(file)).or_else(|| ggufs.iter().find(in_any_folder))
        }
        Some(tag) => tagged(tag),
    };
    match found.map(|name| part_names(name)) {
        Some(files) => Ok(Choice { entry: files[0].clone(), files }),
        None if models.is_empty() => {
            Err(failed(repository, "it has no such GGUF or safetensors weights; check the name"))
        }
        None => {
            Err(failed(repository, format!("name one of its files, or its type, as in {repository}:Q8_0: {models:?}")))
        }
    }
}

/// The first part of each model, without the files that only accompany one.
fn models<'a>(repository: &str, ggufs: &[&'a str]) -> Vec<&'a str> {
    let own_name = repository.rsplit('/').next().unwrap_or(repository);
    let leads = |name: &str, word: &str| name.split('/').any(|part| words(part).next().as_deref() == Some(word));
    let has = |name: &str, word: &str| words(name).any(|it| it == word);
    let mut models = ggufs.to_vec();
    models.retain(|name| part_names(name)[0] == *name);
    models.retain(|name| !name.to_lowercase().contains("mmproj") && !leads(name, "imatrix"));
    for word in SIDE_WORDS.iter().filter(|word| !leads(own_name, word)) {
        models.retain(|name| !leads(name, word));
        // Further in, the word may be part of the model's own name, as in Qwen3.5-MTP-Q4_K_M.gguf.
        if !has(own_name, word) && !models.iter().all(|name| has(name, word)) {
            models.retain(|name| !has(name, word));
        }
    }
    models
}

fn words(name: &str) -> impl Iterator<Item = String> {
    name.split(['-', '.', '_', '/']).map(str::to_lowercase)
}

/// An underscore may come before a tag but not after it, since Q4_K is not Q4_K_M.
fn has_tag(name: &str, tag: &str) -> bool {
    let name = name.to_lowercase();
    !tag.is_empty()
        && name.match_indices(&tag.to_lowercase()).any(|(start, found)| {
            let starts_word = start == 0 || name[..start].ends_with(['-', '.', '/', '_']);
            starts_word && name[start + found.len()..].starts_with(['-', '.', '/'])
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(repository: &str, files: &str, tag: &str) -> Option<String> {
        let files = Vec::from_iter(files.split_whitespace().map(str::to_owned));
        choose(repository, &files, Some(tag)).ok().map(|choice| choice.entry)
    }

    #[test]
    fn a_tag_is_a_type_or_a_file_name_and_never_picks_a_side_file() {
        let files = "Big-Q4_K_M.gguf Big-UD-Q4_K_XL.gguf Big-Compact.gguf Big-I-Compact.gguf big_bf16.gguf \
            Q6_K/Big-Q6_K-00001-of-00002.gguf Q6_K/Big-Q6_K-00002-of-00002.gguf Big-Instruct-Q8_0.gguf \
            mmproj-F16.gguf Big.mmproj-Q8_0.gguf mtp-Q8_0.gguf MTP/B-Q5_0.gguf Big-draft-Q8_0.gguf eagle3-Q4_0.gguf";
        for (tag, expected) in [
            ("UD-Q4_K_XL", Some("Big-UD-Q4_K_XL.gguf")),
            ("q4_k_xl", Some("Big-UD-Q4_K_XL.gguf")),
            ("Compact", Some("Big-Compact.gguf")),
            ("I-Compact", Some("Big-I-Compact.gguf")),
            ("latest", Some("Big-Q4_K_M.gguf")),
            ("BF16", Some("big_bf16.gguf")),
            ("Q8_0", Some("Big-Instruct-Q8_0.gguf")),
            ("Big-Q4_K_M.gguf", Some("Big-Q4_K_M.gguf")),
            ("Big-draft-Q8_0.gguf", Some("Big-draft-Q8_0.gguf")),
            ("Big-Q6_K-00002-of-00002.gguf", Some("Q6_K/Big-Q6_K-00001-of-00002.gguf")),
            ("F16", None),
            ("Q4_K", None),
            ("Q4_0", None),
            ("Q5_0", None),
            ("", None),
        ] {
            assert_eq!(entry("org/Big-GGUF", files, tag).as_deref(), expected, "{tag}");
        }
    }

    #[test]
    fn a_model_may_have_a_side_files_word_in_its_own_name() {
        let files = "Big-MTP-Q8_0.gguf mtp-Big-Q8_0.gguf";
        assert_eq!(entry("org/Big-MTP-GGUF", files, "Q8_0").unwrap(), "Big-MTP-Q8_0.gguf");
        assert_eq!(entry("org/other", files, "Q8_0").unwrap(), "Big-MTP-Q8_0.gguf");
        assert_eq!(entry("org/Eagle-7B", "eagle-7b.Q8_0.gguf", "Q8_0").unwrap(), "eagle-7b.Q8_0.gguf");
    }
}
