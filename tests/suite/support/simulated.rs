//! Runs the command line on lavapipe behind `tests/simgpu`, which makes it keep a discrete card's rules.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Output,
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{assert_within, tiny::Tiny, tokens};

pub const AMD: &str = "import=anon,max_import=1024,dma=0,vendor=0x1002,driver=3";
pub const NVIDIA: &str = "import=writable,vendor=0x10de,driver=4";
pub const NO_IMPORT: &str = "import=none,budget=0,offset_align=64";

/// Puts a driver for each GPU into `folder`, and returns the variables that make a program find just those.
pub fn simulate(gpus: &[&str], folder: &Path) -> Vec<(String, OsString)> {
    let shim = env::var("SIMGPU").expect("run the tests with ./dev test");
    let mut variables = Vec::new();
    let mut manifests = Vec::new();
    for (index, settings) in gpus.iter().enumerate() {
        let [library, manifest] = ["so", "json"].map(|kind| folder.join(format!("gpu{index}.{kind}")));
        fs::copy(&shim, &library).unwrap();
        let driver = json!({"file_format_version": "1.0.1", "ICD": {"library_path": library, "api_version": "1.4.0"}});
        fs::write(&manifest, driver.to_string()).unwrap();
        variables.push((format!("SIMGPU_gpu{index}"), format!("{settings},card={}", index + 1).into()));
        manifests.insert(0, manifest);
    }
    variables.push(("VK_DRIVER_FILES".into(), env::join_paths(manifests).unwrap()));
    variables
}

pub struct Run {
    pub output: Output,
    /// For each GPU that was opened.
    pub counters: Vec<Value>,
}

impl Run {
    /// Fails on any message of the validation layer, and on a leak.
    pub fn new(gpus: &[&str], arguments: &[&str], cache: &Path) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut command = assert_cmd::Command::new(env!("CARGO_BIN_EXE_vkinfer"));
        let counters = folder.path().join("counters");
        command.envs(simulate(gpus, folder.path())).env("SIMGPU_STATS", &counters);
        command.env("VKINFER_CACHE", cache).envs([
            ("VK_LOADER_DISABLE_SELECT", "1"),
            ("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation"),
            ("VK_LAYER_VALIDATE_SYNC", "1"),
            ("VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "1"),
            ("VK_LAYER_LOG_FILENAME", "stdout"),
            ("VK_LAYER_DEBUG_ACTION", "VK_DBG_LAYER_ACTION_LOG_MSG"),
        ]);
        let output = command.args(arguments).timeout(Duration::from_secs(300)).output().unwrap();
        assert!(!String::from_utf8_lossy(&output.stdout).contains("Validation"), "{gpus:?}: {output:?}");
        let lines = fs::read_to_string(counters).unwrap_or_else(|_| panic!("{gpus:?} opened no GPU: {output:?}"));
        let mut counters: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        counters.sort_by_key(|gpu| gpu["gpu"].to_string());
        assert!(counters.iter().all(|gpu| gpu["leaked"] == 0), "{gpus:?}: {counters:?}");
        Self { output, counters }
    }

    pub fn count(&self, gpu: usize, counter: &str) -> usize {
        self.counters[gpu][counter].as_u64().unwrap() as usize
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.output.stderr).into_owned()
    }
}

/// A tiny model, the logits that it must give, and a cache that lasts from run to run.
pub struct Bench {
    folder: TempDir,
    count: u32,
    expected: Vec<f32>,
}

impl Bench {
    pub fn new(count: u32) -> Self {
        Self::of(&Tiny::usual(), count)
    }

    pub fn of(tiny: &Tiny, count: u32) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("tiny.gguf"), tiny.gguf().bytes()).unwrap();
        Self { folder, count, expected: tiny.logits(&tokens(count)) }
    }

    pub fn cache(&self) -> PathBuf {
        self.folder.path().join("cache")
    }

    /// Checks the logits, if the command succeeds.
    pub fn run(&self, gpus: &[&str], flags: &str) -> Run {
        let [model, out] = ["tiny.gguf", "out.npy"].map(|name| self.folder.path().join(name).display().to_string());
        let ids = Vec::from_iter(tokens(self.count).iter().map(u32::to_string)).join(",");
        let arguments =
            ["logits", "-m", &model, "--tokens", &ids, "--out", &out, "-c", "64"].into_iter().chain(flags.split(' '));
        let run = Run::new(gpus, &Vec::from_iter(arguments), &self.cache());
        if run.output.status.success() {
            // The kernels for real GPUs take prompts in 8 bits.
            assert_within(&bytemuck::pod_collect_to_vec(&fs::read(out).unwrap()[128..]), &self.expected, 3e-2);
        }
        run
    }
}
