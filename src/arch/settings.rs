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
    ("expert_count", &[0.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_shared_count", &[0.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_softcapping", &[0.0]),
    ("logit_scale", &[0.0, 1.0]),
    // Pooling comes after the layers. A reranker, which is 4, has a head of its own.
    ("pooling_type", &[0.0, 1.0, 2.0, 3.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("rope.dimension_sections", &[]),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
    ("router_logit_softcapping", &[0.0]),
    ("swin_norm", &[0.0]),
    ("use_parallel_residual", &[0.0]),
    ("use_sliding_window", &[0.0]),
];

pub(super) struct Settings<'a> {
    pub architecture: &'static str,
    pub metadata: &'a Metadata,
    read: RefCell<BTreeSet<String>>,
}

impl<'a> Settings<'a> {
    pub fn new(architecture: &'static str, metadata: &'a Metadata) -> Self {
        Self { architecture, metadata, read: RefCell::default() }
    }

    pub fn get<T: FromValue<'a> + PartialEq>(&self, key: &str) -> Result<Option<T>> {
        self.read.borrow_mut().insert(key.to_owned());
        let name = format!("{}.{key}", self.architecture);
        self.metadata.get(&name).or_else(|mistyped| match self.metadata.get::<Vec<T>>(&name) {
            // A setting may be listed layer by layer, though all layers agree.
            Ok(Some(mut layers)) if layers.windows(2).all(|pair| pair[0] == pair[1]) => Ok(layers.pop()),
            Ok(_) => Err(self.unsupported(key, format_args!("[differing by layer]"))),
            Err(_) => Err(mistyped),
        })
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
        for (key, neutral) in ARITHMETIC.iter().filter(|(key, _)| !self.read.borrow().contains(*key)) {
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
        let problem =
            format!("the setting {}.{key} = {value:?} is not supported; use another model", self.architecture);
        Error::unsupported(&self.metadata.file, problem)
    }

    pub fn invalid(&self, key: &str, problem: impl std::fmt::Display) -> Error {
        self.metadata.invalid(format!("the setting {}.{key} {problem}", self.architecture))
    }
}
