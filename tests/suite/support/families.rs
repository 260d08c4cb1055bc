//! Tiny models of each architecture as safetensors folders, with the logits that `transformers` gives.

use std::fs;

use serde_json::{Map, Value, json};
use tempfile::TempDir;
use vkinfer::{LoadOptions, Model};

use super::{assert_within, logits};

const VOCABULARY: usize = 40;
const POSITIONS: [usize; 3] = [0, 11, 23];

fn cases() -> Map<String, Value> {
    serde_json::from_str(include_str!("../../data/architectures.json")).unwrap()
}

pub struct Family {
    pub name: String,
    pub folder: TempDir,
    pub configs: Vec<Value>,
    expected: Vec<f32>,
}

impl Family {
    pub fn all() -> impl Iterator<Item = Self> {
        cases().into_iter().map(|(name, _)| Self::named(&name))
    }

    pub fn named(name: &str) -> Self {
        let (case, folder) = (&cases()[name], tempfile::tempdir().unwrap());
        let (mut header, mut data) = (json!({}), Vec::new());
        for (seed, (tensor, shape)) in case["tensors"].as_object().unwrap().iter().enumerate() {
            let (lengths, start): (Vec<usize>, _) = (serde_json::from_value(shape.clone()).unwrap(), data.len());
            for index in (7919 * seed..).take(lengths.iter().product()) {
                let uniform = ((index * index % 65521 * 40503 + index) % 256) as f32 / 256.0;
                data.extend((if lengths.len() == 1 { uniform + 0.5 } else { (uniform - 0.5) / 2.0 }).to_le_bytes());
            }
            header[tensor] = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
        }
        let header = header.to_string();
        let file = [&header.len().to_le_bytes(), header.as_bytes(), &data].concat();
        fs::write(folder.path().join("model.safetensors"), file).unwrap();
        let (configs, expected) = serde_json::from_value(json!([case["configs"], case["logits"]])).unwrap();
        let it = Self { name: name.into(), folder, configs, expected };
        it.configure(&it.configs[0]);
        it
    }

    pub fn configure(&self, config: &Value) {
        fs::write(self.folder.path().join("config.json"), config.to_string()).unwrap();
    }

    pub fn tokens() -> Vec<u32> {
        (0..24).map(|index| (index * index * 7 + 3) % VOCABULARY as u32).collect()
    }

    /// With a context between the two original ones of the Phi models.
    pub fn load(&self, options: &LoadOptions) -> Model {
        let mut options = options.clone();
        options.context = Some(32);
        Model::load(self.folder.path(), &options).unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    #[track_caller]
    pub fn check(&self, model: &Model) {
        println!("{}: {:?}", self.name, model.plan());
        let all = logits(model, &Self::tokens());
        assert_within(&POSITIONS.map(|at| &all[at * VOCABULARY..][..VOCABULARY]).concat(), &self.expected, 3e-3);
    }

    /// Of the last token.
    #[track_caller]
    pub fn check_last(&self, logits: &[f32]) {
        assert_within(logits, &self.expected[2 * VOCABULARY..], 3e-3);
    }
}
