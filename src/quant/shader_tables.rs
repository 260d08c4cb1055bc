//! What both the shaders and the host must know of a format: how fine its scales are, and its grid as
//! `shaders/include/table.glsl` holds it in shared memory.
//!
//! The build script turns these into GLSL, so this file depends on `grids` alone.

use super::grids;

/// The number of words in a table, and the word at each index.
pub(crate) type Table = (usize, fn(usize) -> u32);

/// Whether the format with this name has a scale for every 16 weights, and not one for every 32.
pub(crate) fn has_fine_scales(format: &str) -> bool {
    ["Q2_K", "Q3_K", "Q6_K", "IQ2_XS", "IQ2_S", "IQ1_M", "NVFP4"].contains(&format)
}

/// The table of the format with this name, if it has one.
pub(crate) fn table(format: &str) -> Option<Table> {
    Some(match format {
        "IQ4_NL" | "IQ4_XS" => (grids::IQ4_LEVELS.len(), |i| (grids::IQ4_LEVELS[i] as u8).into()),
        "IQ3_S" => (grids::IQ3_S.len(), |i| word(&grids::IQ3_S[i])),
        "IQ3_XXS" => (grids::IQ3_XXS.len(), |i| word(&grids::IQ3_XXS[i])),
        "IQ2_S" => (grids::IQ2_S.len(), |i| iq2_word(grids::IQ2_S[i])),
        "IQ2_XS" => (grids::IQ2_XS.len(), |i| iq2_word(grids::IQ2_XS[i])),
        "IQ2_XXS" => (grids::IQ2_XXS.len(), |i| iq2_word(grids::IQ2_XXS[i])),
        "IQ1_S" | "IQ1_M" => (grids::IQ1.len() / 2, |i| iq1_bits(2 * i) | iq1_bits(2 * i + 1) << 4),
        _ => return None,
    })
}

fn word(quad: &[i8]) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|i| quad[i] as u8))
}

/// The levels 8, 25 and 43 differ only in the bits 0x33, so a point's second quad fits in the gaps.
fn iq2_word(point: [i8; 8]) -> u32 {
    word(&point[..4]) & 0x3333_3333 | (word(&point[4..]) & 0x3333_3333) << 2
}

/// Two bits a weight, in the low nibbles of a word.
fn iq1_bits(index: usize) -> u32 {
    let point = grids::IQ1[index].map(|level| level + 1);
    word(&point[..4]) | word(&point[4..]) << 2
}
