//! Models with real shapes and random weights, for benchmarks that need no download.

mod file;

use std::{
    fmt,
    io::{Read, Seek},
    str::FromStr,
};

use self::file::{File, Setting, Tensor};
use crate::{DType, Error};

/// A model that is made up as it is read. It has no tokenizer.
#[derive(Clone, Copy, Debug)]
pub struct Generated {
    name: &'static str,
    layers: usize,
    width: usize,
    /// Of the feed-forward network, or of each expert.
    hidden: usize,
    heads: usize,
    key_heads: usize,
    head_size: usize,
    vocabulary: usize,
    /// How many there are, and how many a token uses.
    experts: Option<(usize, usize)>,
    /// With Q4_K, the matrices that a Q4_K_M file keeps finer are Q6_K.
    dtype: DType,
}

impl Generated {
    /// The shapes of Llama 3 8B.
    pub const LLAMA_8B: Self = Self {
        name: "llama-8b",
        layers: 32,
        width: 4096,
        hidden: 14336,
        heads: 32,
        key_heads: 8,
        head_size: 128,
        vocabulary: 128_256,
        experts: None,
        dtype: DType::Q4_K,
    };
    /// The shapes of Qwen3-30B-A3B.
    pub const QWEN3_30B_A3B: Self = Self {
        name: "qwen3-30b-a3b",
        layers: 48,
        width: 2048,
        hidden: 768,
        key_heads: 4,
        vocabulary: 151_936,
        experts: Some((128, 8)),
        ..Self::LLAMA_8B
    };
    /// The shapes of Qwen3-32B.
    pub const QWEN3_32B: Self = Self {
        name: "qwen3-32b",
        layers: 64,
        width: 5120,
        hidden: 25_600,
        heads: 64,
        vocabulary: 151_936,
        ..Self::LLAMA_8B
    };
    /// The shapes of Llama 3 70B.
    pub const LLAMA_70B: Self =
        Self { name: "llama-70b", layers: 80, width: 8192, hidden: 28_672, heads: 64, ..Self::LLAMA_8B };
    /// 2.2 GiB of Q8_0, for loading.
    pub const BIG: Self = Self {
        name: "big",
        layers: 48,
        width: 2048,
        hidden: 5632,
        key_heads: 4,
        head_size: 64,
        vocabulary: 32_000,
        dtype: DType::Q8_0,
        ..Self::LLAMA_8B
    };
    /// A dense model that a software device runs in seconds.
    pub const SMALL: Self = Self {
        name: "small",
        layers: 4,
        width: 512,
        hidden: 1536,
        heads: 8,
        key_heads: 2,
        head_size: 64,
        vocabulary: 4096,
        ..Self::LLAMA_8B
    };
    /// The same with experts.
    pub const SMALL_MOE: Self = Self { name: "small-moe", hidden: 256, experts: Some((32, 4)), ..Self::SMALL };

    const ALL: [Self; 7] = [
        Self::LLAMA_8B,
        Self::LLAMA_70B,
        Self::QWEN3_30B_A3B,
        Self::QWEN3_32B,
        Self::BIG,
        Self::SMALL,
        Self::SMALL_MOE,
    ];
    const MOST_LAYERS: usize = 512;

    /// This model, and then the same with one layer fewer each time.
    pub fn shortened(self) -> impl Iterator<Item = Self> {
        (1..=self.layers).rev().map(move |layers| Self { layers, ..self })
    }

    /// Bytes of all weights.
    pub fn bytes(self) -> usize {
        self.tensors().iter().map(Tensor::bytes).sum()
    }

    /// The model as a GGUF file, which is the same each time.
    pub fn reader(self) -> impl Read + Seek + Send + 'static {
        File::new(&self.settings(), &self.tensors())
    }

    fn settings(self) -> Vec<(String, Setting)> {
        let architecture = if self.experts.is_some() { "qwen3moe" } else { "llama" };
        let mut own = vec![
            ("block_count", Setting::Count(self.layers)),
            ("context_length", Setting::Count(32_768)),
            ("vocab_size", Setting::Count(self.vocabulary)),
            ("embedding_length", Setting::Count(self.width)),
            ("feed_forward_length", Setting::Count(self.hidden)),
            ("attention.head_count", Setting::Count(self.heads)),
            ("attention.head_count_kv", Setting::Count(self.key_heads)),
            ("attention.key_length", Setting::Count(self.head_size)),
            ("attention.value_length", Setting::Count(self.head_size)),
            ("attention.layer_norm_rms_epsilon", Setting::Real(1e-5)),
        ];
        if let Some((count, used)) = self.experts {
            own.push(("expert_count", Setting::Count(count)));
            own.push(("expert_used_count", Setting::Count(used)));
            own.push(("expert_feed_forward_length", Setting::Count(self.hidden)));
        }
        let mut settings = vec![
            ("general.architecture".to_owned(), Setting::Text(architecture)),
            // With this, llama.cpp's benchmark takes the file too.
            ("tokenizer.ggml.model".to_owned(), Setting::Text("no_vocab")),
        ];
        settings.extend(own.into_iter().map(|(key, value)| (format!("{architecture}.{key}"), value)));
        settings
    }

    fn tensors(self) -> Vec<Tensor> {
        let Self { layers, width, hidden, dtype, .. } = self;
        let finer = if dtype == DType::Q4_K { DType::Q6_K } else { dtype };
        let queries = self.heads * self.head_size;
        let keys = self.key_heads * self.head_size;
        // Embeddings outweigh what the layers add, so that each token has experts of its own.
        let embedding = Tensor { size: 64.0, ..Tensor::matrix("token_embd", dtype, &[width, self.vocabulary]) };
        let mut tensors = vec![embedding];
        for layer in 0..layers {
            let name = |name: &str| format!("blk.{layer}.{name}");
            // Q4_K_M's rule: the first and last eighth of the layers, and every third between.
            let favoured = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
            let sensitive = if favoured { finer } else { dtype };
            tensors.extend([
                Tensor::norm(&name("attn_norm"), width),
                Tensor::matrix(&name("attn_q"), dtype, &[width, queries]),
                Tensor::matrix(&name("attn_k"), dtype, &[width, keys]),
                Tensor::matrix(&name("attn_v"), sensitive, &[width, keys]),
                Tensor::matrix(&name("attn_output"), dtype, &[queries, width]),
                Tensor::norm(&name("ffn_norm"), width),
            ]);
            match self.experts {
                None => tensors.extend([
                    Tensor::matrix(&name("ffn_gate"), dtype, &[width, hidden]),
                    Tensor::matrix(&name("ffn_up"), dtype, &[width, hidden]),
                    Tensor::matrix(&name("ffn_down"), sensitive, &[hidden, width]),
                ]),
                Some((count, _)) => tensors.extend([
                    Tensor::norm(&name("attn_q_norm"), self.head_size),
                    Tensor::norm(&name("attn_k_norm"), self.head_size),
                    Tensor::matrix(&name("ffn_gate_inp"), DType::F32, &[width, count]),
                    Tensor::matrix(&name("ffn_gate_exps"), dtype, &[width, hidden, count]),
                    Tensor::matrix(&name("ffn_up_exps"), dtype, &[width, hidden, count]),
                    Tensor::matrix(&name("ffn_down_exps"), sensitive, &[hidden, width, count]),
                ]),
            }
        }
        tensors.push(Tensor::norm("output_norm", width));
        tensors.push(Tensor::matrix("output", finer, &[width, self.vocabulary]));
        tensors
    }
}

/// `NAME`, or `NAME:LAYERS`.
impl FromStr for Generated {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (name, layers) = text.split_once(':').map_or((text, None), |(name, layers)| (name, Some(layers)));
        let Some(model) = Self::ALL.into_iter().find(|model| model.name == name) else {
            return Err(Error::invalid_input(format!("choose from {}", Self::ALL.map(|it| it.name).join(", "))));
        };
        match layers.map(str::parse) {
            None => Ok(model),
            Some(Ok(layers @ 1..=Self::MOST_LAYERS)) => Ok(Self { layers, ..model }),
            Some(_) => Err(Error::invalid_input(format!("after the colon come 1 to {} layers", Self::MOST_LAYERS))),
        }
    }
}

impl fmt::Display for Generated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.layers)
    }
}
