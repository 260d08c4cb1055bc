//! A model that says exactly what a test needs.

use super::{
    gguf::{Gguf, Tensor, Value},
    tiny::{Tiny, VOCABULARY, WIDTH},
};

pub const END: u32 = 1;
/// Two tokens whose spelling and type a test may choose.
pub const OPEN: u32 = 299;
pub const CLOSE: u32 = 300;

/// As `tokenizer.ggml.token_type` numbers them.
pub const ORDINARY: u32 = 1;
pub const CONTROL: u32 = 3;
pub const ADDED: u32 = 4;

/// A token for each character, which must be visible ASCII.
pub fn letters(text: &str) -> Vec<u32> {
    text.bytes().map(|byte| u32::from(byte - b'!') + 2).collect()
}

/// After a turn's end it says `script`. Each token decides the next, so one that comes twice closes a loop.
pub fn scripted(script: &[&[u32]]) -> Gguf {
    let mut random = fastrand::Rng::with_seed(1);
    let embeddings = Vec::from_iter((0..VOCABULARY * WIDTH).map(|_| if random.bool() { 1.0f32 } else { -1.0 }));
    let mut output = vec![0.0f32; VOCABULARY * WIDTH];
    for pair in [&[END][..], &script.concat()].concat().windows(2) {
        for column in 0..WIDTH {
            output[pair[1] as usize * WIDTH + column] += embeddings[pair[0] as usize * WIDTH + column];
        }
    }
    let mut gguf = Tiny::usual().gguf();
    let adds_to_stream = |tensor: &&mut Tensor| tensor.name.contains("attn_output") || tensor.name.contains("ffn_down");
    gguf.tensors.iter_mut().filter(adds_to_stream).for_each(|tensor| tensor.bytes.fill(0));
    for (name, numbers) in [("token_embd", embeddings), ("output_norm", vec![1.0; WIDTH]), ("output", output)] {
        let name = format!("{name}.weight");
        gguf = gguf.without(&name);
        let shape = vec![WIDTH, numbers.len() / WIDTH];
        gguf.tensors.push(Tensor { name, type_id: 0, shape, bytes: bytemuck::cast_slice(&numbers).into() });
    }
    gguf
}

impl Gguf {
    pub fn with_token(mut self, id: u32, spelling: &str, kind: u32) -> Self {
        for (key, value) in &mut self.settings {
            match (key.as_str(), value) {
                ("tokenizer.ggml.tokens", Value::List(list)) => list[id as usize] = spelling.into(),
                ("tokenizer.ggml.token_type", Value::List(list)) => list[id as usize] = Value::U32(kind),
                _ => {}
            }
        }
        self
    }
}

/// Says "hm" between these markers, and then "Yes".
pub fn thinker([open, close]: [&str; 2], kind: u32) -> Gguf {
    let gguf = scripted(&[&[OPEN], &letters("hm"), &[CLOSE], &letters("Yes"), &[END]]);
    gguf.with_token(OPEN, open, kind).with_token(CLOSE, close, kind)
}
