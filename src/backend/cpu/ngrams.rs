//! Looks up the n-grams that end in a token.

use super::matrix::Matrix;
use crate::graph::NgramHash;

/// `tokens` is one row of the operation's input.
pub(super) fn embed_ngrams(tokens: &[f32], table: &Matrix, hash: &NgramHash, out: &mut [f32]) {
    let end = u64::from(hash.end_token);
    let token = |back: usize| (tokens[back] as u64).checked_sub(1).unwrap_or(end);
    let heads_a_length = hash.heads.len() / (hash.multipliers.len() - 1);
    let mut heads = hash.heads.iter().zip(out.chunks_mut(table.weight.columns));
    let mut mixed = token(0).wrapping_mul(hash.multipliers[0]);
    let mut has_ended = false;
    for (back, &multiplier) in hash.multipliers.iter().enumerate().skip(1) {
        has_ended |= token(back) == end;
        mixed ^= if has_ended { end } else { token(back) }.wrapping_mul(multiplier);
        for (rows, out) in heads.by_ref().take(heads_a_length) {
            table.decode(rows.start + (mixed % rows.len() as u64) as usize, out);
        }
    }
}
