//! Runs one part in a process of its own, and gathers what it printed.

use std::{
    env,
    fs::{self, File},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value};

use super::Part;
use crate::args::{DeviceArgs, KernelsName};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Complete,
    /// Its time ran out.
    CutShort,
    Failed,
}

#[derive(Serialize)]
pub struct Outcome {
    pub status: Status,
    pub seconds: f64,
    /// Warnings and errors: vkinfer's, and the driver's.
    pub messages: Vec<String>,
    /// What it found before it ended, in whatever way.
    pub results: Map<String, Value>,
}

pub fn run(part: Part, devices: &DeviceArgs, limit: Duration, folder: &Path) -> Result<Outcome> {
    let start = Instant::now();
    // Files, unlike pipes, never fill up, and can be read while a stuck process still has them open.
    let [stdout, stderr] = ["stdout", "stderr"].map(|name| folder.join(name));
    let mut command = Command::new(env::current_exe()?);
    command.args(["report", "--part", &part.name(), "--seconds", &limit.as_secs().max(1).to_string()]);
    command.args(devices.device.iter().map(|list| format!("--device={list}")));
    command.args((devices.kernels == KernelsName::Safe).then_some("--kernels=safe"));
    command.env("VKINFER_CACHE", folder);
    let mut child =
        command.stdin(Stdio::null()).stdout(File::create(&stdout)?).stderr(File::create(&stderr)?).spawn()?;
    let exit = wait(&mut child, limit)?;
    if exit.is_none() {
        child.kill()?;
        // Its memory must be free for the next part, but one that is stuck in the driver never ends.
        wait(&mut child, Duration::from_secs(2))?;
    }

    let status = match exit {
        None => Status::CutShort,
        Some(exit) if exit.success() => Status::Complete,
        Some(_) => Status::Failed,
    };
    let mut outcome =
        Outcome { status, seconds: start.elapsed().as_secs_f64(), messages: Vec::new(), results: Map::new() };
    for path in [stdout, stderr] {
        String::from_utf8_lossy(&fs::read(&path)?).lines().for_each(|line| outcome.take(line));
        fs::remove_file(path)?;
    }
    // With 0 or 1 it has said all there is to say.
    if let Some(exit) = exit.filter(|exit| !matches!(exit.code(), Some(0 | 1))) {
        outcome.messages.push(format!("the process ended with {exit}"));
    }
    Ok(outcome)
}

/// `None` if it is still running after `limit`.
fn wait(child: &mut Child, limit: Duration) -> Result<Option<ExitStatus>> {
    let deadline = Instant::now() + limit;
    loop {
        let exit = child.try_wait()?;
        if exit.is_some() || Instant::now() >= deadline {
            return Ok(exit);
        }
        thread::sleep(Duration::from_millis(20));
    }
}

impl Outcome {
    /// A line of JSON extends the lists that it names, and replaces other results. Any other is a message.
    fn take(&mut self, line: &str) {
        let Ok(findings) = serde_json::from_str::<Map<String, Value>>(line) else {
            self.messages.push(line.to_owned());
            return;
        };
        for (key, value) in findings {
            match (self.results.get_mut(&key), value) {
                (Some(Value::Array(rows)), Value::Array(more)) => rows.extend(more),
                (_, value) => drop(self.results.insert(key, value)),
            }
        }
    }
}
