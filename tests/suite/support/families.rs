//! Tiny models of each architecture as safetensors folders and as GGUFs, with the logits that `transformers` gives.

use std::{fs, sync::LazyLock};

use serde_json::{Map, Value, json};
use tempfile::TempDir;
use vkinfer::{LoadOptions, Model, Source};

use super::{
    assert_within,
    gguf::{self, Gguf, Tensor},
    logits,
};

const VOCABULARY: usize = 40;
const POSITIONS: [usize; 3] = [0, 11, 23];

static CASES: LazyLock<Map<String, Value>> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../data/architectures.json")).unwrap());

fn setting(value: &Value) -> gguf::Value {
    match value {
        Value::Bool(flag) => gguf::Value::Bool(*flag),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) if items.iter().any(|it| it.as_u64() > Some(u32::MAX.into())) => {
            gguf::Value::List(items.iter().map(|it| gguf::Value::U64(it.as_u64().unwrap())).collect())
        }
        Value::Array(items) => gguf::Value::List(items.iter().map(setting).collect()),
        number if number.is_u64() => gguf::Value::U32(number.as_u64().unwrap() as u32),
        number => gguf::Value::F32(number.as_f64().unwrap() as f32),
    }
}

pub struct Family {
    pub name: String,
    pub folder: TempDir,
    pub configs: Vec<Value>,
    expected: Vec<f32>,
    /// Those of all tensors, one after another.
    numbers: Vec<f32>,
}

impl Family {
    pub fn all() -> impl Iterator<Item = Self> {
        CASES.keys().map(|name| Self::named(name))
    }

    pub fn named(name: &str) -> Self {
        let (case, folder) = (&CASES[name], tempfile::tempdir().unwrap());
        let (mut header, mut data) = (json!({}), Vec::new());
        for (seed, (tensor, shape)) in case["tensors"].as_object().unwrap().iter().enumerate() {
            let (lengths, start): (Vec<usize>, _) = (serde_json::from_value(shape.clone()).unwrap(), data.len());
            let is_packed = tensor.ends_with("_blocks") || tensor.ends_with("_scales");
            for index in (7919 * seed..).take(lengths.iter().product()) {
                let byte = ((index * index % 65521 * 40503 + index) % 256) as u8;
                let uniform = f32::from(byte) / 256.0;
                match lengths.len() {
                    _ if is_packed => data.push(if tensor.ends_with("_blocks") { byte } else { 122 + byte % 3 }),
                    _ if tensor.ends_with("A_log") => data.extend((3.0 * uniform - 4.0).to_le_bytes()),
                    1 => data.extend((uniform + 0.5).to_le_bytes()),
                    _ => data.extend(((uniform - 0.5) / 2.0).to_le_bytes()),
                }
            }
            let dtype = if is_packed { "U8" } else { "F32" };
            header[tensor] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
        }
        let numbers = bytemuck::pod_collect_to_vec(&data);
        for (tensor, integers) in case["integers"].as_object().unwrap() {
            let (integers, start): (Vec<u64>, _) = (serde_json::from_value(integers.clone()).unwrap(), data.len());
            data.extend(bytemuck::cast_slice(&integers));
            header[tensor] = json!({"dtype": "I64", "shape": [integers.len()], "data_offsets": [start, data.len()]});
        }
        let header = header.to_string();
        let file = [&header.len().to_le_bytes(), header.as_bytes(), &data].concat();
        fs::write(folder.path().join("model.safetensors"), file).unwrap();
        let (configs, expected) = serde_json::from_value(json!([case["configs"], case["logits"]])).unwrap();
        let it = Self { name: name.into(), folder, configs, expected, numbers };
        it.configure(&it.configs[0]);
        it
    }

    pub fn has_gguf(&self) -> bool {
        !CASES[&self.name]["gguf"].is_null()
    }

    /// As llama.cpp's converter writes it. If that loses a setting, it expects the logits without it from now on.
    pub fn convert(&mut self) -> Gguf {
        let converted = &CASES[&self.name]["gguf"];
        if let Ok(logits) = serde_json::from_value(converted["logits"].clone()) {
            self.expected = logits;
        }
        let mut file = Gguf::new();
        for (key, value) in converted["settings"].as_object().unwrap() {
            file = file.with(key, setting(value));
        }
        for (name, tensor) in converted["tensors"].as_object().unwrap() {
            let numbers: Vec<f32> = serde_json::from_value(tensor["numbers"].clone()).unwrap_or_else(|_| {
                let runs: Vec<(usize, usize, usize)> = serde_json::from_value(tensor["runs"].clone()).unwrap();
                let plus = tensor["plus"].as_f64().unwrap() as f32;
                let picked = runs
                    .into_iter()
                    .flat_map(|(start, len, step)| self.numbers[start..].iter().step_by(step).take(len));
                picked.map(|it| it + plus).collect()
            });
            let shape = serde_json::from_value(tensor["shape"].clone()).unwrap();
            file.tensors.push(Tensor {
                name: name.clone(),
                type_id: 0,
                shape,
                bytes: bytemuck::pod_collect_to_vec(&numbers),
            });
        }
        file
    }

    pub fn configure(&self, config: &Value) {
        fs::write(self.folder.path().join("config.json"), config.to_string()).unwrap();
    }

    pub fn tokens() -> Vec<u32> {
        (0..24).map(|index| (index * index * 7 + 3) % VOCABULARY as u32).collect()
    }

    pub fn load(&self, options: &LoadOptions) -> Model {
        self.load_from(self.folder.path().into(), options)
    }

    /// With a context between the two original ones of the Phi models.
    pub fn load_from(&self, source: Source, options: &LoadOptions) -> Model {
        let mut options = options.clone();
        options.context = Some(32);
        Model::load(source, &options).unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    #[track_caller]
    pub fn check(&self, model: &Model) {
        println!("{}: {:?}", self.name, model.plan());
        let all = logits(model, &Self::tokens());
        assert_within(&POSITIONS.map(|at| &all[at * VOCABULARY..][..VOCABULARY]).concat(), &self.expected, 3e-3);
    }

    /// Holds the logits of its prediction block against those of one that is made of `transformers`' layers.
    #[track_caller]
    pub fn check_block(&self, model: &Model) {
        let all = vkinfer::internal::prediction_logits(model, &Self::tokens()).unwrap();
        let expected: Vec<f32> = serde_json::from_value(CASES[&self.name]["predicted"].clone()).unwrap();
        assert_within(&POSITIONS.map(|at| &all[at * VOCABULARY..][..VOCABULARY]).concat(), &expected, 3e-3);
    }

    /// Of the last token.
    #[track_caller]
    pub fn check_last(&self, logits: &[f32]) {
        assert_within(logits, &self.expected[2 * VOCABULARY..], 3e-3);
    }
}
