//! The settings in a `config.json`, resolved as `transformers` resolves them.

use std::collections::BTreeMap;

use serde_json::{Map, Value as Json};

use super::{Names, Naming};
use crate::{
    Error, Result,
    format::{Metadata, Value},
};

/// Far above any real model's.
const MOST_LAYERS: u64 = 4096;

/// What every kind of model heeds, with the GGUF keys that follow the architecture's name.
const SETTINGS: Names = &[
    ("num_hidden_layers", "block_count"),
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("hidden_act", "hidden_activation"),
    ("tie_word_embeddings", "tied_output"),
];

const ROPE_SETTINGS: Names = &[
    ("rope_theta", "rope.freq_base"),
    ("partial_rotary_factor", "rope.dimension_share"),
    ("type", "rope.scaling.type"),
    ("rope_type", "rope.scaling.type"),
    ("factor", "rope.scaling.factor"),
    ("original_max_position_embeddings", "rope.scaling.original_context_length"),
    ("low_freq_factor", "rope.scaling.low_freq_factor"),
    ("high_freq_factor", "rope.scaling.high_freq_factor"),
    ("attention_factor", "rope.scaling.magnitude"),
    ("beta_fast", "rope.scaling.yarn_beta_fast"),
    ("beta_slow", "rope.scaling.yarn_beta_slow"),
    ("truncate", "rope.scaling.yarn_truncate"),
    ("mscale", "rope.scaling.yarn_mscale"),
    ("mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
    ("llama_4_scaling_beta", "rope.temperature_scale"),
    ("short_factor", "rope.scaling.short_factors"),
    ("long_factor", "rope.scaling.long_factors"),
];

const LOCAL_ROPE_SETTINGS: Names =
    &[("rope_theta", "rope.freq_base_swa"), ("type", "rope.scaling.type_swa"), ("rope_type", "rope.scaling.type_swa")];

pub(super) fn translate(whole: &Json, naming: &Naming, file: String) -> Result<Metadata> {
    let is_nested = whole["text_config"].is_object();
    let mut config = if is_nested { whole["text_config"].clone() } else { whole.clone() };
    // The output matrix belongs to the whole model.
    if let Some(tied) = whole.get("tie_word_embeddings") {
        config["tie_word_embeddings"] = tied.clone();
    }
    let mut it = Translation {
        architecture: naming.architecture,
        path: if is_nested { "text_config." } else { "" },
        metadata: Metadata { file, values: BTreeMap::new(), spellings: BTreeMap::new() },
    };
    it.check_rope(&config)?;
    (naming.amend)(&mut config);

    let defaults = (naming.defaults)();
    let tables = Vec::from_iter([SETTINGS].into_iter().chain(naming.settings.iter().copied()));
    for source in [&defaults, &config] {
        tables.iter().for_each(|names| it.take(source, "", names));
    }
    it.take_rope(&config, &defaults);
    it.take_layers(&config, &tables)?;
    it.metadata.values.insert("general.architecture".to_owned(), Value::Text(naming.architecture.to_owned()));
    Ok(it.metadata)
}

struct Translation {
    architecture: &'static str,
    /// What the text model's keys start with.
    path: &'static str,
    metadata: Metadata,
}

impl Translation {
    /// Later calls win. A null takes a default back.
    fn take(&mut self, object: &Json, path: &str, names: &[(&str, &str)]) {
        for (theirs, ours) in names {
            let key = format!("{}.{ours}", self.architecture);
            let spelling = format!("{}{path}{theirs}", self.path);
            let Some(json) = object.get(theirs) else {
                self.metadata.spellings.entry(key).or_insert(spelling);
                continue;
            };
            self.metadata.spellings.insert(key.clone(), spelling);
            match json {
                Json::Null => self.metadata.values.remove(&key),
                _ => self.metadata.values.insert(key, to_value(json)),
            };
        }
    }

    fn check_rope(&self, config: &Json) -> Result<()> {
        let parameters = &config["rope_parameters"];
        let objects = [
            ("rope_scaling", &config["rope_scaling"]),
            ("rope_parameters", parameters),
            ("rope_parameters.full_attention", &parameters["full_attention"]),
            ("rope_parameters.sliding_attention", &parameters["sliding_attention"]),
        ];
        match objects.into_iter().find(|(_, json)| !json.is_object() && !json.is_null()) {
            Some((key, _)) => Err(self.malformed(key, "should be an object")),
            None => Ok(()),
        }
    }

    /// The old `rope_scaling` replaces the new `rope_parameters` as a whole. Keys at the top fill in what that
    /// leaves out, but the original context at the top wins.
    fn take_rope(&mut self, config: &Json, defaults: &Json) {
        let is_old = config["rope_scaling"].as_object().is_some_and(|it| !it.is_empty());
        let key = if is_old { "rope_scaling" } else { "rope_parameters" };
        let parameters = if config[key].is_null() { &defaults[key] } else { &config[key] };
        let is_by_kind = ["full_attention", "sliding_attention"].iter().any(|kind| parameters.get(kind).is_some());
        let (full, path) = match is_by_kind {
            true => (&parameters["full_attention"], format!("{key}.full_attention.")),
            false => (parameters, format!("{key}.")),
        };
        let fill_ins = &ROPE_SETTINGS[..2];
        self.take(defaults, "", fill_ins);
        self.take(&without_nulls(config), "", fill_ins);
        // Without a type, a factor means nothing.
        self.take(&serde_json::json!({"rope_type": "default"}), &path, ROPE_SETTINGS);
        self.take(&without_nulls(full), &path, ROPE_SETTINGS);
        self.take(
            &without_nulls(&parameters["sliding_attention"]),
            &format!("{key}.sliding_attention."),
            LOCAL_ROPE_SETTINGS,
        );
        if !is_by_kind {
            let original = [("original_max_position_embeddings", "rope.scaling.original_context_length")];
            self.take(&without_nulls(config), "", &original);
        }
    }

    /// Makes a list of each setting that `per_layer_config` changes for some layer, by its number or its kind.
    fn take_layers(&mut self, config: &Json, tables: &[Names]) -> Result<()> {
        let changes = match &config["per_layer_config"] {
            Json::Null => return Ok(()),
            Json::Object(changes) => changes,
            _ => return Err(self.malformed("per_layer_config", "should be an object")),
        };
        let layers = config["num_hidden_layers"].as_u64().unwrap_or(0).min(MOST_LAYERS) as usize;
        let of_layer = |layer: usize| {
            let is_meant = |name: &&String| name.parse() == Ok(layer) || config["layer_types"][layer] == **name;
            changes.keys().find(is_meant).map(|name| &changes[name])
        };
        let changed = Vec::from_iter((0..layers).map(of_layer));
        for (theirs, ours) in tables.iter().copied().flatten() {
            let own = |layer: usize| changed[layer].and_then(|it| it.get(theirs));
            if (0..layers).any(|layer| own(layer).is_some()) {
                let key = format!("{}.{ours}", self.architecture);
                let usual = self.metadata.values.get(&key).cloned().unwrap_or_else(|| to_value(&Json::Null));
                let list = (0..layers).map(|layer| own(layer).map_or_else(|| usual.clone(), to_value)).collect();
                self.metadata.values.insert(key, Value::List(list));
            }
        }
        Ok(())
    }

    fn malformed(&self, key: &str, problem: &str) -> Error {
        self.metadata.invalid(format!("the setting {}{key} {problem}", self.path))
    }
}

fn without_nulls(json: &Json) -> Json {
    let present = json.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    Json::Object(Map::from_iter(present.map(|(key, value)| (key.clone(), value.clone()))))
}

/// What no setting can be becomes text, so that whatever reads it reports it.
fn to_value(json: &Json) -> Value {
    match json {
        Json::Bool(flag) => Value::Bool(*flag),
        Json::Number(number) => {
            number.as_i64().map_or_else(|| Value::Float(number.as_f64().unwrap_or(0.0)), Value::Int)
        }
        Json::String(text) => Value::Text(text.clone()),
        Json::Array(items) => Value::List(items.iter().map(to_value).collect()),
        Json::Null | Json::Object(_) => Value::Text(json.to_string()),
    }
}
