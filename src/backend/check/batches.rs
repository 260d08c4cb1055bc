//! The cases with several sequences in a step.

use super::{Case, Extra, Layer, cases::convolution};
use crate::{DType, Result, backend::CacheType, graph::Heads};

/// Each has the position and the rows of its spans.
const ALONE: &[(usize, usize)] = &[(70, 1)];
pub(super) const DECODING: &[(usize, usize)] = &[(300, 1), (0, 1), (16, 1), (47, 1), (15, 1)];
/// Tokens being decoded, two drafts of one length, and two chunks of prompts.
pub(super) const MIXED: &[(usize, usize)] = &[(90, 1), (5, 1), (30, 3), (0, 3), (40, 45), (0, 10)];

pub(super) fn rows(spans: &[(usize, usize)]) -> usize {
    spans.iter().map(|&(_, rows)| rows).sum()
}

pub(super) fn in_spans(case: Case, spans: &[(usize, usize)]) -> Case {
    Case { name: format!("{} in {} sequences", case.name, spans.len()), spans: spans.to_vec(), ..case }
}

pub(super) fn batches() -> Result<Vec<Case>> {
    let heads = Heads::new(4, 2, 32);
    let windowed = Heads { window: Some(13), ..heads };
    let attention = |heads, cache_type, spans| -> Result<Case> {
        Ok(in_spans(Case::attention(heads, cache_type, rows(spans), 0, 1)?, spans))
    };
    let layer = |extra: Extra, heads, spans| -> Result<Case> {
        let layer = Layer { width: 96, hidden: 96, heads, rotated: 32, extra, ..Layer::typical(DType::Q8_0) };
        Ok(in_spans(Case::new(format!("layer with {extra:?}"), rows(spans), |g| layer.build(g))?, spans))
    };
    let in_shards = |case: Case| Case { name: format!("{}, in shards", case.name), cache_shards: 3, ..case };
    Ok(vec![
        attention(heads, CacheType::F16, DECODING)?.in_every_variant(),
        attention(heads, CacheType::F16, MIXED)?.in_every_variant(),
        attention(windowed, CacheType::Q8_0, MIXED)?,
        in_shards(attention(heads, CacheType::Q8_0, MIXED)?),
        in_shards(attention(windowed, CacheType::F16, DECODING)?),
        layer(Extra::None, heads, DECODING)?,
        layer(Extra::None, heads, MIXED)?,
        layer(Extra::HeadNorms, heads, ALONE)?,
        layer(Extra::HeadNorms, windowed, MIXED)?,
        in_shards(layer(Extra::HeadNorms, heads, DECODING)?),
        in_spans(convolution("", 3, rows(MIXED))?, MIXED),
    ])
}
