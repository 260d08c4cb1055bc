//! Writes GGUF files, right and wrong.

use std::sync::LazyLock;

use vkinfer::DType;

#[derive(Clone)]
pub enum Value {
    Bool(bool),
    U16(u16),
    U32(u32),
    U64(u64),
    F32(f32),
    Text(String),
    List(Vec<Value>),
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl Value {
    fn kind(&self) -> u32 {
        match self {
            Self::Bool(_) => 7,
            Self::U16(_) => 2,
            Self::U32(_) => 4,
            Self::F32(_) => 6,
            Self::Text(_) => 8,
            Self::List(_) => 9,
            Self::U64(_) => 10,
        }
    }

    fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Bool(it) => vec![u8::from(*it)],
            Self::U16(it) => it.to_le_bytes().into(),
            Self::U32(it) => it.to_le_bytes().into(),
            Self::U64(it) => it.to_le_bytes().into(),
            Self::F32(it) => it.to_le_bytes().into(),
            Self::Text(it) => [&it.len().to_le_bytes(), it.as_bytes()].concat(),
            Self::List(items) => {
                let head = [&items[0].kind().to_le_bytes()[..], &items.len().to_le_bytes()].concat();
                head.into_iter().chain(items.iter().flat_map(Self::bytes)).collect()
            }
        }
    }
}

#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub type_id: u32,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// As the gguf package numbers them.
pub fn type_id(dtype: DType) -> u32 {
    static BLOCKS: LazyLock<serde_json::Value> =
        LazyLock::new(|| serde_json::from_str(include_str!("../../data/blocks.json")).unwrap());
    BLOCKS[dtype.name()]["id"].as_u64().unwrap() as u32
}

#[derive(Clone)]
pub struct Gguf {
    pub version: u32,
    pub alignment: usize,
    pub settings: Vec<(String, Value)>,
    pub tensors: Vec<Tensor>,
}

impl Gguf {
    pub fn new() -> Self {
        Self { version: 3, alignment: 32, settings: Vec::new(), tensors: Vec::new() }
    }

    pub fn with(self, key: &str, value: impl Into<Value>) -> Self {
        let mut it = self.without(key);
        it.settings.push((key.into(), value.into()));
        it
    }

    /// Without the setting or the tensor of this name.
    pub fn without(mut self, name: &str) -> Self {
        self.settings.retain(|(key, _)| key != name);
        self.tensors.retain(|tensor| tensor.name != name);
        self
    }

    pub fn tensor(&mut self, name: &str) -> &mut Tensor {
        self.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let settings = self.clone().with("general.alignment", Value::U32(self.alignment as u32)).settings;
        let counts = [self.tensors.len(), settings.len()].map(usize::to_le_bytes).concat();
        let mut file = [b"GGUF", &self.version.to_le_bytes()[..], &counts].concat();
        for (key, value) in settings {
            file.extend([Value::Text(key).bytes(), value.kind().to_le_bytes().into(), value.bytes()].concat());
        }
        let mut data = Vec::new();
        for tensor in &self.tensors {
            data.resize(data.len().next_multiple_of(self.alignment), 0xff);
            file.extend(Value::Text(tensor.name.clone()).bytes());
            file.extend((tensor.shape.len() as u32).to_le_bytes());
            file.extend(tensor.shape.iter().flat_map(|length| length.to_le_bytes()));
            file.extend([&tensor.type_id.to_le_bytes()[..], &data.len().to_le_bytes()].concat());
            data.extend(&tensor.bytes);
        }
        file.resize(file.len().next_multiple_of(self.alignment), 0);
        [file, data].concat()
    }

    /// As `llama-gguf-split` cuts a model: only the first part has the settings.
    pub fn split(&self, count: usize) -> Vec<Vec<u8>> {
        let parts = self.tensors.chunks(self.tensors.len().div_ceil(count)).enumerate().map(|(number, tensors)| {
            let part = Self { tensors: tensors.to_vec(), ..if number == 0 { self.clone() } else { Self::new() } };
            part.with("split.no", Value::U16(number as u16)).with("split.count", Value::U16(count as u16)).bytes()
        });
        parts.collect()
    }
}

/// Random blocks whose largest weight is near `size`.
pub fn random_weights(dtype: DType, count: usize, size: f32, random: &mut fastrand::Rng) -> Vec<u8> {
    let mut decoded = vec![0.0; dtype.block_weights()];
    let mut pool = Vec::new();
    while pool.len() < 101 {
        let mut block = Vec::from_iter((0..dtype.bytes(decoded.len())).map(|_| random.u8(..)));
        if dtype == DType::NVFP4 {
            // Its four scales would hardly ever be small together.
            block[..4].iter_mut().for_each(|scale| *scale %= 16);
        }
        dtype.decode(&block, &mut decoded);
        if decoded.iter().all(|it| it.abs() <= size) && decoded.iter().any(|it| it.abs() >= size / 3.0) {
            pool.push(block);
        }
    }
    let mut bytes = Vec::with_capacity(dtype.bytes(count));
    (0..count / decoded.len()).for_each(|_| bytes.extend_from_slice(&pool[random.usize(..pool.len())]));
    bytes
}
