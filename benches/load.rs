//! Runs `vkinfer bench-load` on a random model of 1 GiB. Arguments are passed on to it.
//!
//!     cargo bench --bench load -- --device 0,1

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/suite/support/gguf.rs"]
mod gguf;

use std::{
    error::Error,
    fs,
    process::{Command, ExitCode},
};

use gguf::{Gguf, Tensor, Value};
use vkinfer::DType;

const LAYERS: usize = 20;
const WIDTH: usize = 2048;
const HIDDEN: usize = 5632;
const KEY_WIDTH: usize = 512;

const LAYER: [(&str, usize, usize); 9] = [
    ("attn_norm", 1, WIDTH),
    ("attn_q", WIDTH, WIDTH),
    ("attn_k", KEY_WIDTH, WIDTH),
    ("attn_v", KEY_WIDTH, WIDTH),
    ("attn_output", WIDTH, WIDTH),
    ("ffn_norm", 1, WIDTH),
    ("ffn_gate", HIDDEN, WIDTH),
    ("ffn_up", HIDDEN, WIDTH),
    ("ffn_down", WIDTH, HIDDEN),
];

fn model() -> Gguf {
    let size = |size: usize| Value::U32(size as u32);
    let mut gguf = Gguf::new()
        .with("general.architecture", "llama")
        .with("llama.block_count", size(LAYERS))
        .with("llama.context_length", size(256))
        .with("llama.embedding_length", size(WIDTH))
        .with("llama.feed_forward_length", size(HIDDEN))
        .with("llama.attention.head_count", size(WIDTH / 64))
        .with("llama.attention.head_count_kv", size(KEY_WIDTH / 64))
        .with("llama.attention.layer_norm_rms_epsilon", Value::F32(1e-5));
    let layers =
        (0..LAYERS).flat_map(|layer| LAYER.map(|(name, rows, columns)| (format!("blk.{layer}.{name}"), rows, columns)));
    let others = [("token_embd".to_owned(), 50_000, WIDTH), ("output_norm".to_owned(), 1, WIDTH)];
    let mut random = fastrand::Rng::with_seed(1);
    for (name, rows, columns) in others.into_iter().chain(layers) {
        let dtype = if rows == 1 { DType::F32 } else { DType::Q8_0 };
        let bytes = gguf::random_weights(dtype, rows * columns, 0.05, &mut random);
        gguf.tensors.push(Tensor {
            name: format!("{name}.weight"),
            type_id: gguf::type_id(dtype),
            shape: vec![columns, rows],
            bytes,
        });
    }
    gguf
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    // Not the system's temporary folder, which is often in RAM.
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR"))?;
    fs::write(&file, model().bytes())?;
    let arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let status = Command::new(env!("CARGO_BIN_EXE_vkinfer"))
        .args(["bench-load", "-m"])
        .arg(file.path())
        .args(arguments)
        .status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
