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
