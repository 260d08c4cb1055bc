//! Files that are unusual but sound give the logits of a clean one.

use std::fs;

use vkinfer::{Model, Source};

use crate::support::{
    gguf::{Gguf, Value},
    logits, on_cpu,
    tiny::Tiny,
    tokens,
};

fn logits_of(source: impl Into<Source>) -> Vec<f32> {
    logits(&Model::load(source, &on_cpu()).unwrap(), &tokens(5))
}

#[test]
fn any_alignment_order_width_or_missing_option_loads() {
    let clean = || Tiny::usual().gguf().with("llama.rope.freq_base", Value::F32(10_000.0));
    let expected = logits_of(Source::memory(clean().bytes()));
    let mut shuffled = clean();
    fastrand::Rng::with_seed(1).shuffle(&mut shuffled.tensors);
    shuffled.settings.reverse();
    let optional = ["llama.context_length", "llama.rope.freq_base", "tokenizer.ggml.token_type", "tokenizer.ggml.pre"];
    let mut files = vec![
        ("shuffled", shuffled.bytes()),
        ("bytes after the end", [clean().bytes(), vec![7; 5000]].concat()),
        ("optional keys missing", optional.into_iter().fold(clean(), Gguf::without).bytes()),
        ("a narrow integer", clean().with("llama.embedding_length", Value::U16(256)).bytes()),
        ("a wide integer", clean().with("llama.attention.head_count_kv", Value::U64(2)).bytes()),
        ("an integer for a float", clean().with("llama.rope.freq_base", Value::U32(10_000)).bytes()),
    ];
    files.extend([1, 2, 24, 64, 65536].map(|alignment| ("an alignment", Gguf { alignment, ..clean() }.bytes())));
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        fs::write(folder.path().join("it.gguf"), bytes).unwrap();
        assert!(logits_of(folder.path().join("it.gguf")) == expected, "{name}");
    }
}

#[test]
fn any_path_to_it_loads() {
    let (root, bytes) = (tempfile::tempdir().unwrap(), Tiny::usual().gguf().bytes());
    let expected = logits_of(Source::memory(bytes.clone()));
    let folder = root.path().join("mes modèles 模型");
    let file = folder.join("un modèle.gguf");
    fs::create_dir(&folder).unwrap();
    fs::write(&file, bytes).unwrap();
    for neighbour in ["README.md", "._un modèle.gguf", "mmproj-f16.gguf", "un modèle-mmproj.gguf"] {
        fs::write(folder.join(neighbour), "").unwrap();
    }
    assert!(logits_of(&file) == expected && logits_of(&folder) == expected);

    #[cfg(unix)]
    for (target, link) in [(&file, "file link"), (&folder, "folder link"), (&file, "link.gguf")] {
        std::os::unix::fs::symlink(target.strip_prefix(&root).unwrap(), root.path().join(link)).unwrap();
        assert!(logits_of(root.path().join(link)) == expected, "{link}");
    }
}
