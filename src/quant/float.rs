//! Unquantised formats, as blocks of one weight.

pub(super) fn single(block: &[u8; 4], out: &mut [f32; 1]) {
    out[0] = f32::from_le_bytes(*block);
}

pub(super) fn half(block: &[u8; 2], out: &mut [f32; 1]) {
    out[0] = super::half_at(block, 0);
}

pub(super) fn brain(block: &[u8; 2], out: &mut [f32; 1]) {
    out[0] = f32::from_le_bytes([0, 0, block[0], block[1]]);
}
