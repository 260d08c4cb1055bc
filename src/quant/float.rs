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

pub(super) fn eight_bits(block: &[u8; 1], out: &mut [f32; 1]) {
    out[0] = e4m3(block[0]);
}

/// A sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. With all seven set it is not a number.
pub(super) const fn e4m3(byte: u8) -> f32 {
    let exponent = byte >> 3 & 15;
    let mantissa = byte & 7;
    let magnitude = match (exponent, mantissa) {
        (15, 7) => f32::NAN,
        (0, _) => mantissa as f32 / 512.0,
        _ => (((8 + mantissa) as u32) << exponent) as f32 / 1024.0,
    };
    if byte < 128 { magnitude } else { -magnitude }
}
