use serde_json::Value;
use vkinfer::DType;

#[test]
fn every_format_decodes_as_the_gguf_package_does() {
    let blocks: Value = serde_json::from_str(include_str!("../data/blocks.json")).unwrap();
    for dtype in DType::ALL {
        let (hex, expected) =
            (blocks[dtype.name()]["bytes"].as_str().unwrap(), blocks[dtype.name()]["weights"].as_array().unwrap());
        let bytes =
            Vec::from_iter((0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()));
        assert_eq!(dtype.bytes(expected.len()), bytes.len());
        let mut found = vec![0.0; expected.len()];
        dtype.decode(&bytes, &mut found);
        assert_eq!(found, Vec::from_iter(expected.iter().map(|it| it.as_f64().unwrap() as f32)), "{dtype}");
    }
}

/// One block meets few of a grid's points. These meet them all.
#[test]
fn thousands_of_blocks_decode_to_the_gguf_packages_checksum() {
    let blocks: Value = serde_json::from_str(include_str!("../data/blocks.json")).unwrap();
    for dtype in DType::ALL {
        let mut weights = vec![0.0; 2048 * dtype.block_weights()];
        let states = std::iter::successors(Some(1u32), |it| Some(it.wrapping_mul(1664525).wrapping_add(1013904223)));
        let bytes = Vec::from_iter(states.skip(1).take(dtype.bytes(weights.len())).map(|state| (state >> 24) as u8));
        dtype.decode(&bytes, &mut weights);
        let bits = weights.iter().map(|&it| if it.is_finite() && it != 0.0 { it.to_bits() } else { 0 });
        let checksum = bits.fold(0, |sum, bits| (sum * 31 + u64::from(bits)) % ((1 << 32) - 5));
        assert_eq!(Some(checksum), blocks[dtype.name()]["sweep"].as_u64(), "{dtype}");
    }
}
