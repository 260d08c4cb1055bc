//! Models that the benchmarks make up.

use std::{fs, io::Read};

use vkinfer::{ModelFile, Source, internal::Generated};

use crate::{command_line::Desk, support::assert_mentions};

#[test]
fn the_large_ones_have_the_sizes_of_the_models_that_they_stand_for() {
    // The published Q4_K_M files, which hold a tokenizer too, have 4.92 and 18.56 GB.
    for (name, layers, gigabytes) in [("llama-8b", 32, 4.92), ("qwen3-30b-a3b", 48, 18.56)] {
        let generated: Generated = name.parse().unwrap();
        let info = ModelFile::open(Source::seekable(generated.reader())).unwrap().info();
        assert_eq!((info.layers, info.weight_bytes), (layers, generated.bytes()));
        assert!((info.weight_bytes as f64 / 1e9 - gigabytes).abs() < 0.02, "{info:?}");
    }
}

#[test]
fn tokens_choose_different_experts() {
    let line = "bench --generated small-moe:2 -p 0 -n 16 -r 1 -c 64 --cpu-moe --expert-cache 4M --host-compute cpu";
    let hits = Desk::new().json(line)["expert_hit_rate"].as_f64().unwrap();
    // A quarter of them fit in the cache.
    assert!((0.05..0.6).contains(&hits), "{hits}");
}

#[test]
fn bench_load_saves_one_but_never_over_another_file() {
    let desk = Desk::new();
    let line = "bench-load --generated small:1 -r 1 -c 64 --load-mode stream --backend cpu";
    desk.run(&format!("{line} --save small.gguf"), 0);
    let mut expected = Vec::new();
    "small:1".parse::<Generated>().unwrap().reader().read_to_end(&mut expected).unwrap();
    assert!(fs::read(desk.0.path().join("small.gguf")).unwrap() == expected);
    assert_mentions(desk.run(&format!("{line} --save tiny.gguf"), 1).err, &["tiny.gguf exists"]);
    assert_eq!(desk.json(line)[0]["devices"], 1);
}

#[test]
fn wrong_names_are_wrong_usage() {
    for (flags, expected) in [("huge", "llama-8b"), ("small:0", "1 to 512"), ("small -m tiny.gguf", "--model")] {
        assert_mentions(Desk::new().run(&format!("bench --generated {flags}"), 2).err, &[expected]);
    }
}
