//! Tiny random Llamas, and their logits by the textbook formulas in double precision.

use std::{collections::BTreeMap, f64::consts::TAU, fs, path::Path};

use serde_json::json;
use vkinfer::DType::{self, *};

use super::gguf::{Gguf, Tensor, Value, random_weights, type_id};

pub const VOCABULARY: usize = 301;
pub const LAYERS: usize = 3;
pub const WIDTH: usize = 256;
const HIDDEN: usize = 512;
const HEADS: usize = 8;
const KEY_HEADS: usize = 2;
/// Not the width over the heads, so it must come from the settings.
const HEAD: usize = 64;
const BASE: f64 = 500.0;
const EPSILON: f64 = 1e-3;

/// GGUF name, Hugging Face name, rows, columns.
const LAYER: [(&str, &str, usize, usize); 9] = [
    ("attn_norm", "input_layernorm", 1, WIDTH),
    ("attn_q", "self_attn.q_proj", HEADS * HEAD, WIDTH),
    ("attn_k", "self_attn.k_proj", KEY_HEADS * HEAD, WIDTH),
    ("attn_v", "self_attn.v_proj", KEY_HEADS * HEAD, WIDTH),
    ("attn_output", "self_attn.o_proj", WIDTH, HEADS * HEAD),
    ("ffn_norm", "post_attention_layernorm", 1, WIDTH),
    ("ffn_gate", "mlp.gate_proj", HIDDEN, WIDTH),
    ("ffn_up", "mlp.up_proj", HIDDEN, WIDTH),
    ("ffn_down", "mlp.down_proj", WIDTH, HIDDEN),
];

struct Matrix {
    name: String,
    hub_name: String,
    dtype: DType,
    rows: usize,
    columns: usize,
    bytes: Vec<u8>,
}

pub struct Tiny {
    matrices: Vec<Matrix>,
    /// Tied output, and Llama 3's RoPE scaling.
    llama3: bool,
}

impl Tiny {
    /// The matrices take `dtypes` in turn.
    pub fn new(dtypes: &[DType], llama3: bool) -> Self {
        let mut shapes = vec![("token_embd".to_owned(), "model.embed_tokens".to_owned(), VOCABULARY, WIDTH)];
        for layer in 0..LAYERS {
            shapes.extend(LAYER.map(|(name, hub, rows, columns)| {
                (format!("blk.{layer}.{name}"), format!("model.layers.{layer}.{hub}"), rows, columns)
            }));
        }
        shapes.push(("output_norm".into(), "model.norm".into(), 1, WIDTH));
        shapes.extend((!llama3).then(|| ("output".into(), "lm_head".into(), VOCABULARY, WIDTH)));
        let (mut random, mut dtypes) = (fastrand::Rng::with_seed(1), dtypes.iter().cycle());
        let matrices = shapes.into_iter().map(|(name, hub_name, rows, columns)| {
            let (dtype, size) =
                if rows == 1 { (F32, 1.5) } else { (*dtypes.next().unwrap(), 2.5 / (columns as f32).sqrt()) };
            Matrix {
                name,
                hub_name,
                dtype,
                rows,
                columns,
                bytes: random_weights(dtype, rows * columns, size, &mut random),
            }
        });
        Self { matrices: matrices.collect(), llama3 }
    }

    /// The one that most tests use. Its blocks of 34 bytes are as badly aligned as any.
    pub fn usual() -> Self {
        Self::new(&[Q8_0], true)
    }

    fn frequency(pair: usize) -> f64 {
        BASE.powf(-2.0 * pair as f64 / HEAD as f64)
    }

    /// From the Llama 3 paper's code, for a factor of 8, bounds of 1 and 4, and an original context of 64.
    fn divisor(&self, pair: usize) -> f64 {
        let wavelength = TAU / Self::frequency(pair);
        let smooth = (64.0 / wavelength - 1.0) / (4.0 - 1.0);
        match wavelength {
            _ if !self.llama3 || wavelength < 64.0 / 4.0 => 1.0,
            _ if wavelength > 64.0 => 8.0,
            _ => 1.0 / ((1.0 - smooth) / 8.0 + smooth),
        }
    }

    pub fn gguf(&self) -> Gguf {
        let sizes = [
            ("block_count", LAYERS),
            ("context_length", 8192),
            ("embedding_length", WIDTH),
            ("feed_forward_length", HIDDEN),
            ("attention.head_count", HEADS),
            ("attention.head_count_kv", KEY_HEADS),
            ("attention.key_length", HEAD),
        ];
        let sizes = sizes
            .into_iter()
            .fold(Gguf::new(), |it, (key, size)| it.with(&format!("llama.{key}"), Value::U32(size as u32)));
        let mut gguf = with_vocabulary(sizes)
            .with("general.architecture", "llama")
            .with("llama.rope.freq_base", Value::F32(BASE as f32))
            .with("llama.attention.layer_norm_rms_epsilon", Value::F32(EPSILON as f32));
        for Matrix { name, dtype, rows, columns, bytes, .. } in &self.matrices {
            let shape = if *rows == 1 { vec![*columns] } else { vec![*columns, *rows] };
            gguf.tensors.push(Tensor {
                name: format!("{name}.weight"),
                type_id: type_id(*dtype),
                shape,
                bytes: bytes.clone(),
            });
        }
        if self.llama3 {
            let bytes = (0..HEAD / 2).flat_map(|pair| (self.divisor(pair) as f32).to_le_bytes()).collect();
            gguf.tensors.push(Tensor { name: "rope_freqs.weight".into(), type_id: 0, shape: vec![HEAD / 2], bytes });
        }
        gguf
    }

    /// Writes the same model as a Hugging Face folder, in two shards with headers of odd length.
    pub fn write_folder(&self, folder: &Path) {
        let scaling = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64});
        let config = json!({
            "model_type": "llama", "num_hidden_layers": LAYERS, "hidden_size": WIDTH, "intermediate_size": HIDDEN,
            "num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "head_dim": HEAD, "rms_norm_eps": EPSILON,
            "rope_theta": BASE, "rope_scaling": self.llama3.then_some(scaling), "tie_word_embeddings": self.llama3,
        });
        fs::write(folder.join("config.json"), format!("\u{feff}{config:#}").replace('\n', "\r\n")).unwrap();
        let mut weight_map = BTreeMap::new();
        for (index, matrices) in self.matrices.chunks(16).enumerate() {
            let (file, mut header, mut data) = (format!("model-{index}.safetensors"), json!({}), Vec::new());
            for Matrix { name, hub_name, dtype, rows, columns, bytes } in matrices {
                let start = data.len();
                // There a head's rotary pairs are its two halves.
                let rotated = name.ends_with("attn_q") || name.ends_with("attn_k");
                for row in 0..*rows {
                    let from =
                        if rotated { row / HEAD * HEAD + row % (HEAD / 2) * 2 + row % HEAD / (HEAD / 2) } else { row };
                    data.extend(bytes.chunks(dtype.bytes(*columns)).nth(from).unwrap());
                }
                let (key, shape) =
                    (format!("{hub_name}.weight"), if *rows == 1 { json!([columns]) } else { json!([rows, columns]) });
                header[&key] = json!({"dtype": dtype.name(), "shape": shape, "data_offsets": [start, data.len()]});
                weight_map.insert(key, file.clone());
            }
            let header = format!("{:1$}", header.to_string(), header.to_string().len() | 1);
            fs::write(folder.join(file), [&header.len().to_le_bytes(), header.as_bytes(), &data].concat()).unwrap();
        }
        fs::write(folder.join("model.safetensors.index.json"), json!({"weight_map": weight_map}).to_string()).unwrap();
    }

    pub fn logits(&self, tokens: &[u32]) -> Vec<f32> {
        self.logits_with_cache(tokens, |_| {})
    }

    /// `round` is applied to each position's keys, and to its values.
    pub fn logits_with_cache(&self, tokens: &[u32], round: impl Fn(&mut [f64])) -> Vec<f32> {
        self.forward(tokens, round).0
    }

    /// What the output matrix is given at each position.
    pub fn hidden_states(&self, tokens: &[u32]) -> Vec<Vec<f64>> {
        self.forward(tokens, |_| {}).1
    }

    fn forward(&self, tokens: &[u32], round: impl Fn(&mut [f64])) -> (Vec<f32>, Vec<Vec<f64>>) {
        let decoded = self.matrices.iter().map(|it| {
            let mut weights = vec![0.0; it.rows * it.columns];
            it.dtype.decode(&it.bytes, &mut weights);
            (it.name.as_str(), Vec::from_iter(weights.into_iter().map(f64::from)))
        });
        let weights = BTreeMap::from_iter(decoded);
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let times = |name: &str, x: &[f64]| Vec::from_iter(weights[name].chunks(x.len()).map(|row| dot(row, x)));
        let norm = |name: &str, x: &[f64]| {
            let rms = (dot(x, x) / x.len() as f64 + EPSILON).sqrt();
            Vec::from_iter(x.iter().zip(&weights[name]).map(|(x, gain)| x / rms * gain))
        };
        let add = |a: &[f64], b: Vec<f64>| Vec::from_iter(a.iter().zip(b).map(|(a, b)| a + b));

        let mut caches: [Vec<(Vec<f64>, Vec<f64>)>; LAYERS] = Default::default();
        let mut logits = Vec::new();
        let mut states = Vec::new();
        for (position, &token) in tokens.iter().enumerate() {
            let rope = |x: Vec<f64>| {
                Vec::from_iter(x.chunks(2).enumerate().flat_map(|(index, x)| {
                    let pair = index % (HEAD / 2);
                    let (sin, cos) = (position as f64 * Self::frequency(pair) / self.divisor(pair)).sin_cos();
                    [x[0] * cos - x[1] * sin, x[0] * sin + x[1] * cos]
                }))
            };
            let mut x = weights["token_embd"][token as usize * WIDTH..][..WIDTH].to_vec();
            for (layer, cache) in caches.iter_mut().enumerate() {
                let name = |name| format!("blk.{layer}.{name}");
                let h = norm(&name("attn_norm"), &x);
                let mut keys = rope(times(&name("attn_k"), &h));
                let mut values = times(&name("attn_v"), &h);
                round(&mut keys);
                round(&mut values);
                cache.push((keys, values));
                let mut attended = Vec::new();
                for (head, query) in rope(times(&name("attn_q"), &h)).chunks(HEAD).enumerate() {
                    let at = head * KEY_HEADS / HEADS * HEAD;
                    let odds = Vec::from_iter(
                        cache.iter().map(|(key, _)| (dot(query, &key[at..]) / (HEAD as f64).sqrt()).exp()),
                    );
                    let mix = |i| cache.iter().zip(&odds).map(|((_, value), odds)| odds * value[at + i]).sum::<f64>();
                    attended.extend((0..HEAD).map(|i| mix(i) / odds.iter().sum::<f64>()));
                }
                x = add(&x, times(&name("attn_output"), &attended));
                let h = norm(&name("ffn_norm"), &x);
                let gated = times(&name("ffn_gate"), &h).into_iter().zip(times(&name("ffn_up"), &h));
                x = add(
                    &x,
                    times(
                        &name("ffn_down"),
                        &Vec::from_iter(gated.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up)),
                    ),
                );
            }
            let output = if self.llama3 { "token_embd" } else { "output" };
            logits.extend(times(output, &norm("output_norm", &x)).into_iter().map(|logit| logit as f32));
            states.push(norm("output_norm", &x));
        }
        (logits, states)
    }
}

/// Two control tokens, the 256 bytes, and a few merged pairs.
fn with_vocabulary(gguf: Gguf) -> Gguf {
    let printable =
        (33..=126).chain(161..=172).chain(174..=255 + 68).map(|code| char::from_u32(code).unwrap().to_string());
    let pairs = Vec::from_iter(('a'..='z').flat_map(|a| ['a', 'e'].map(|b| (a, b))).take(VOCABULARY - 258));
    let tokens = ["<s>", "</s>"]
        .map(String::from)
        .into_iter()
        .chain(printable)
        .chain(pairs.iter().map(|(a, b)| format!("{a}{b}")));
    gguf.with("tokenizer.ggml.model", "gpt2")
        .with("tokenizer.ggml.pre", "llama-bpe")
        .with("tokenizer.ggml.tokens", Value::List(tokens.map(Value::Text).collect()))
        .with(
            "tokenizer.ggml.token_type",
            Value::List((0..VOCABULARY).map(|id| Value::U32(if id < 2 { 3 } else { 1 })).collect()),
        )
        .with(
            "tokenizer.ggml.merges",
            Value::List(pairs.iter().map(|(a, b)| Value::Text(format!("{a} {b}"))).collect()),
        )
        .with("tokenizer.ggml.bos_token_id", Value::U32(0))
        .with("tokenizer.ggml.eos_token_id", Value::U32(1))
        .with(
            "tokenizer.chat_template",
            "{{ bos_token }}{% for it in messages %}{{ it.content.strip() + eos_token }}{% endfor %}",
        )
}
