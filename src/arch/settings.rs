//! The metadata under an architecture's prefix.

use std::{cell::RefCell, collections::BTreeSet, fmt::Debug};

use crate::{
    Error, Result,
    format::{FromValue, Metadata, Value},
};

/// Settings that change the arithmetic, with the values at which they do not. One that an
/// architecture leaves unread must have such a value.
const ARITHMETIC: &[(&str, &[f64])] = &[
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.kv_lora_rank", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.output_scale", &[0.0, 1.0]),
    ("attention.q_lora_rank", &[0.0]),
    ("attention.scale", &[0.0]),
    ("attention.shared_kv_layers", &[0.0]),
    ("attention.sliding_window", &[0.0]),
    ("attention.sliding_window_pattern", &[0.0, 1.0]),
    ("attention.temperature_scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("bidirectional", &[0.0]),
    ("embedding_scale", &[0.0, 1.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_shared_count", &[0.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_softcapping", &[0.0]),
    ("logit_scale", &[0.0, 1.0]),
    // Pooling comes after the layers. A reranker, which is 4, has a head of its own.
    ("pooling_type", &[0.0, 1.0, 2.0, 3.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0]),
    ("router_logit_softcapping", &[0.0]),
    ("swin_norm", &[0.0]),
    ("use_parallel_residual", &[0.0]),
];

/// Settings that may differ from layer to layer. A list has zero for a layer that lacks the part.
const BY_LAYER: &[&str] = &[
    "attention.compress_ratios",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "expert_count",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "expert_used_count",
    "feed_forward_length",
];

pub(super) struct Settings<'a> {
    pub architecture: &'static str,
    pub metadata: &'a Metadata,
    /// The layer whose entry counts in a list.
    pub layer: usize,
    read: RefCell<BTreeSet<String>>,
}

impl<'a> Settings<'a> {
    pub fn new(architecture: &'static str, metadata: &'a Metadata) -> Self {
        Self { architecture, metadata, layer: 0, read: RefCell::default() }
    }

    pub fn get<T: FromValue<'a> + PartialEq>(&self, key: &str) -> Result<Option<T>> {
        let name = self.note(key);
        let Some(Value::List(entries)) = self.metadata.values.get(&name) else { return self.metadata.get(&name) };
        let mut list: Vec<T> = self.metadata.required(&name)?;
        if list.windows(2).all(|pair| pair[0] == pair[1]) {
            return Ok(list.pop());
        }
        if !BY_LAYER.contains(&key) {
            return Err(self.unsupported(key, format_args!("[differing by layer]")));
        }
        let own =
            entries.get(self.layer).ok_or_else(|| self.invalid(key, "has fewer entries than there are layers"))?;
        // A layer makes no use of a size of zero, so any other layer's serves.
        let is_used = |entry: &Value| *entry != Value::Int(0);
        let index = if is_used(own) { self.layer } else { entries.iter().position(is_used).unwrap_or(0) };
        Ok(Some(list.swap_remove(index)))
    }

    pub fn is_list(&self, key: &str) -> bool {
        matches!(self.metadata.values.get(&self.note(key)), Some(Value::List(_)))
    }

    pub fn list<T: FromValue<'a>>(&self, key: &str) -> Result<Option<Vec<T>>> {
        self.metadata.get(&self.note(key))
    }

    /// A list may go on for the prediction blocks.
    pub fn for_each_layer<T: FromValue<'a>>(&self, key: &str, layers: usize) -> Result<Option<Vec<T>>> {
        let Some(mut list) = self.list(key)? else { return Ok(None) };
        if list.len() < layers {
            return Err(self.invalid(key, format!("has {} entries for {layers} layers", list.len())));
        }
        list.truncate(layers);
        Ok(Some(list))
    }

    /// Accepts settings that have no effect on this model.
    pub fn pass_over(&self, keys: &[&str]) {
        self.read.borrow_mut().extend(keys.iter().map(|&key| key.to_owned()));
    }

    /// Counts a key as read, and returns its whole name.
    fn note(&self, key: &str) -> String {
        self.pass_over(&[key]);
        format!("{}.{key}", self.architecture)
    }

    /// A size from 1 to `most`. Without a default the key is required.
    pub fn size(&self, key: &str, default: Option<usize>, most: usize) -> Result<usize> {
        match self.get(key)?.or(default) {
            Some(size) if (1..=most).contains(&size) => Ok(size),
            Some(size) => Err(self.invalid(key, format!("is {size}, outside 1 to {most}"))),
            None => Err(self.invalid(key, "is missing")),
        }
    }

    /// A number above zero. Without a default the key is required.
    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        match self.get(key)?.or(default) {
            Some(number) if number > 0.0 => Ok(number),
            Some(number) => Err(self.invalid(key, format!("is {number}, not above zero"))),
            None => Err(self.invalid(key, "is missing")),
        }
    }

    /// A number that writers leave out, or set to zero, when it does not apply.
    pub fn nonzero(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.get(key)?.filter(|&number| number != 0.0))
    }

    /// Refuses a setting unless it is missing or has this value.
    pub fn only<T: FromValue<'a> + PartialEq + Debug>(&self, key: &str, supported: T) -> Result<()> {
        match self.get::<T>(key)? {
            Some(value) if value != supported => Err(self.unsupported(key, value)),
            _ => Ok(()),
        }
    }

    pub fn refuse_unread(&self) -> Result<()> {
        let was_read = |key: &str| self.read.borrow().contains(key);
        // The converter copies what a config says of experts, even if no layer has any.
        let is_moot = |key: &str| key.starts_with("expert_") && !was_read("expert_used_count");
        for (key, neutral) in ARITHMETIC.iter().filter(|(key, _)| !was_read(key) && !is_moot(key)) {
            let number = match self.metadata.values.get(&format!("{}.{key}", self.architecture)) {
                None => continue,
                Some(&Value::Bool(flag)) => f64::from(flag),
                Some(&Value::Int(number)) => number as f64,
                Some(&Value::Float(number)) => number,
                Some(_) => return Err(self.unsupported(key, format_args!("[...]"))),
            };
            if !neutral.contains(&number) {
                return Err(self.unsupported(key, number));
            }
        }
        Ok(())
    }

    pub fn unsupported(&self, key: &str, value: impl Debug) -> Error {
        let name = self.metadata.spelling(&format!("{}.{key}", self.architecture));
        let problem = format!("the setting {name} = {value:?} is not supported; use another model");
        Error::unsupported(&self.metadata.file, problem)
    }

    pub fn invalid(&self, key: &str, problem: impl std::fmt::Display) -> Error {
        let name = self.metadata.spelling(&format!("{}.{key}", self.architecture));
        self.metadata.invalid(format!("the setting {name} {problem}"))
    }
}
