//! Small cases for each kind of work that a model gives a device.

use std::fmt;

use super::{
    Case, Extra, Layer,
    batches::{MIXED, in_spans, rows},
    cases::{awkward_columns, look_up, mixture, norm, on_their_own, project},
};
use crate::{
    DType, Result,
    backend::CacheType,
    graph::{Heads, RecurrentHeads},
};

/// A kind of work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Subject {
    Product(DType),
    Attention {
        heads: Heads,
        latent: Option<usize>,
        cache_type: CacheType,
    },
    Recurrence {
        shape: RecurrentHeads,
        is_mamba: bool,
    },
    Embedding(DType),
    /// What is fused with a layer's products.
    Layer(Extra),
    Experts,
    /// Attention through pages, for tokens being decoded and for prompts.
    Pages,
    /// The cases for a node on its own whose names start so.
    Node(&'static str),
}

impl Subject {
    /// Cases that a faulty kernel is unlikely to pass, for a step of about this many tokens.
    pub fn cases(self, tokens: usize) -> Result<Vec<Case>> {
        let few = tokens.min(37);
        Ok(match self {
            Self::Product(dtype) => with_subnormal_scales(Case::new("product", few, |g| {
                let x = g.input(awkward_columns(dtype));
                let x = norm(g, x, DType::F32, awkward_columns(dtype));
                project(g, x, dtype, 67)
            })?),
            Self::Attention { heads, latent: Some(size), cache_type } => {
                let heads = Heads::new(heads.queries.min(16), 1, heads.size);
                vec![Case::latent_attention(heads, size, cache_type, few, 100, 1)?]
            }
            Self::Recurrence { shape, is_mamba } => {
                vec![Case::recurrence(RecurrentHeads { heads: 4, key_heads: 2, ..shape }, is_mamba, few, 9, 1)?]
            }
            Self::Attention { heads, latent: None, cache_type } => {
                let group = heads.queries / heads.keys;
                // A row of the byte cache is whole blocks of 32.
                let keys = (2..=heads.keys).find(|keys| (keys * heads.size).is_multiple_of(32)).unwrap_or(heads.keys);
                let heads = Heads { window: heads.window.map(|_| 37), ..Heads::new(keys * group, keys, heads.size) };
                vec![Case::attention(heads, cache_type, few, 100, 1)?]
            }
            Self::Embedding(dtype) => {
                with_subnormal_scales(Case::new("embedding", 5, |g| look_up(g, dtype, 13, awkward_columns(dtype)))?)
            }
            Self::Layer(extra) => {
                let heads = Heads::new(4, 2, 32);
                let layer = Layer { width: 128, hidden: 128, heads, rotated: 32, extra, ..Layer::typical(DType::Q8_0) };
                vec![Case { position: 11, ..Case::new("layer", few, |g| layer.build(g))? }]
            }
            Self::Experts => vec![mixture("", few, [DType::Q8_0; 3], 7, 0)?],
            Self::Pages => {
                vec![in_spans(Case::attention(Heads::new(4, 2, 32), CacheType::F16, rows(MIXED), 0, 1)?, MIXED)]
            }
            Self::Node(start) => on_their_own()?.into_iter().filter(|case| case.name.starts_with(start)).collect(),
        })
    }
}

/// The case as it is, and again with weights that only subnormal scales give.
fn with_subnormal_scales(case: Case) -> Vec<Case> {
    vec![case.clone(), Case { subnormal_scales: true, ..case }]
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Product(dtype) => write!(f, "a {dtype} product"),
            Self::Recurrence { is_mamba: true, .. } => f.write_str("the Mamba scan"),
            Self::Recurrence { is_mamba: false, .. } => f.write_str("the delta rule"),
            Self::Attention { heads, cache_type, .. } => {
                let windowed = if heads.window.is_some() { " in a window" } else { "" };
                write!(f, "attention{windowed} with heads of {} and an {cache_type:?} cache", heads.size)
            }
            Self::Embedding(dtype) => write!(f, "a {dtype} embedding"),
            Self::Layer(Extra::None) => f.write_str("a layer"),
            Self::Layer(extra) => write!(f, "a layer with {extra:?}"),
            Self::Experts => f.write_str("a mixture of experts"),
            Self::Pages => f.write_str("attention for several sequences"),
            Self::Node(start) => write!(f, "the case {start:?}"),
        }
    }
}
