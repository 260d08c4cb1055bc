use fastrand::Rng;

use super::*;

/// Random blocks of ordinary size.
fn random_weights(dtype: DType, count: usize, random: &mut Rng) -> Vec<u8> {
    let (mut bytes, mut decoded) = (Vec::new(), vec![0.0; dtype.block_weights()]);
    while bytes.len() < dtype.bytes(count) {
        let block = Vec::from_iter((0..dtype.bytes(decoded.len())).map(|_| random.u8(..)));
        dtype.decode(&block, &mut decoded);
        if decoded.iter().all(|it| it.abs() <= 100.0) && decoded.iter().any(|it| it.abs() >= 1.0) {
            bytes.extend(block);
        }
    }
    bytes
}

/// Whole numbers with a 127 in every 32, times a power of two: bytes hold them exactly.
fn exact_inputs(count: usize, random: &mut Rng) -> Vec<f32> {
    let groups = (0..count.div_ceil(32)).flat_map(|_| {
        let (scale, peak) = (0.5f32.powi(random.i32(0..3)), random.usize(..32));
        Vec::from_iter((0..32).map(|i| scale * if i == peak { -127.0 } else { random.i32(-127..=127) as f32 }))
    });
    groups.take(count).collect()
}

fn multiply(isa: Isa, dtype: DType, weights: &[u8], x: &[f32], columns: usize) -> Vec<f32> {
    let (mut batch, rows) = (Batch::default(), weights.len() / dtype.bytes(columns));
    batch.fill(isa, dtype, columns, x.chunks(columns));
    let mut out = vec![f32::NAN; rows * batch.tokens];
    Product { dtype, weights, batch: &batch, out: &mut out, stride: rows }.run(isa);
    out
}

fn assert_matches_decoding(dtype: DType, weights: &[u8], x: &[f32], columns: usize) {
    let mut decoded = vec![0.0; weights.len() / dtype.bytes(columns) * columns];
    dtype.decode(weights, &mut decoded);
    for isa in Isa::available() {
        let pairs = x.chunks(columns).flat_map(|x| decoded.chunks(columns).map(move |row| (x, row)));
        for (found, (x, row)) in multiply(isa, dtype, weights, x, columns).into_iter().zip(pairs) {
            let terms = x.iter().zip(row).map(|(&x, &weight)| f64::from(x) * f64::from(weight));
            let (expected, size) = (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
            assert!((f64::from(found) - expected).abs() <= 2e-6 * size, "{dtype} {isa:?}: {found} for {expected}");
        }
    }
}

#[test]
fn products_match_the_plain_decoders_in_every_instruction_set() {
    let mut random = Rng::with_seed(1);
    for &dtype in DType::ALL {
        let columns = if dtype.is_float() { 43 } else { 7 * dtype.block_weights() };
        let weights = random_weights(dtype, 11 * columns, &mut random);
        for tokens in [1, 3, 4, BATCH_TOKENS] {
            assert_matches_decoding(dtype, &weights, &exact_inputs(tokens * columns, &mut random), columns);
        }
    }
}

#[test]
fn the_largest_quants_and_inputs_overflow_nothing() {
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_float()) {
        // The byte that fills a block, and the upper byte of its factors, which keeps them finite.
        for pattern in [[0xff, 0x3f], [0x80, 0x80], [0x00, 0x30]] {
            let mut weights = vec![pattern[0]; dtype.bytes(256)];
            let factors: &[usize] = match dtype {
                DType::Q4_1 | DType::Q5_1 | DType::Q4_K | DType::Q5_K => &[1, 3],
                DType::Q2_K => &[81, 83],
                DType::Q3_K | DType::Q6_K | DType::IQ1_M => &[dtype.bytes(256) - 1],
                DType::TQ1_0 | DType::TQ2_0 => &[dtype.bytes(256) - 1],
                DType::MXFP4 => &[0],
                DType::NVFP4 => &[0, 1, 2, 3],
                _ => &[1],
            };
            for block in weights.chunks_mut(dtype.bytes(dtype.block_weights())) {
                factors.iter().for_each(|&at| block[at] = pattern[1]);
            }
            for (tokens, input) in [(1, 127.0), (1, -127.0), (4, 127.0), (4, -127.0)] {
                assert_matches_decoding(dtype, &weights, &vec![input; tokens * 256], 256);
            }
        }
    }
}

#[test]
fn every_8_bit_float_is_widened_as_the_plain_decoder_does() {
    let codes = Vec::from_iter(0..=u8::MAX);
    let mut expected = [0.0; 256];
    DType::F8_E4M3.decode(&codes, &mut expected);
    for isa in Isa::available() {
        for (found, expected) in multiply(isa, DType::F8_E4M3, &codes, &[1.0], 1).into_iter().zip(expected) {
            assert!(found == expected || found.is_nan() && expected.is_nan(), "{isa:?}: {found} for {expected}");
        }
    }
}

#[test]
fn a_nan_among_the_inputs_reaches_only_its_tokens_sums() {
    let weights = random_weights(DType::Q8_0, 64, &mut Rng::with_seed(1));
    for isa in Isa::available() {
        for tokens in [2, 5] {
            let mut x = vec![0.0; tokens * 64];
            x[40] = f32::NAN;
            let sums = multiply(isa, DType::Q8_0, &weights, &x, 64);
            assert!(sums[0].is_nan() && sums[1..].iter().all(|&sum| sum == 0.0), "{isa:?}: {sums:?}");
        }
    }
}

#[test]
fn the_exponential_is_as_good_as_the_librarys() {
    for x in (-8700..=8700).map(|hundredths| hundredths as f32 / 100.0) {
        assert!((f64::from(gate::exp(x)) / f64::from(x).exp() - 1.0).abs() < 4e-7, "{x}");
    }
    assert!(gate::exp(f32::NAN).is_nan() && gate::exp(f32::MIN) < 1e-37 && gate::exp(f32::INFINITY).is_finite());
}
