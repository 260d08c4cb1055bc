//! The server, as the `openai` and `anthropic` packages use it. The tests themselves are in `tests/clients`.

use std::{env, process::Command};

use crate::support::{puppet::puppet, served::Served};

fn pytest(file: &str) {
    let python = env::var("VKINFER_TEST_PYTHON").expect("run the tests with ./dev test");
    let served = Served::on_cpu(&puppet(), "--alias puppet --api-key secret --temp 0 -n 300");
    let mut command = Command::new(python);
    command.args(["-B", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", file]);
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients"));
    // The clients are set up as the server itself says.
    let exports = served.announcement.lines().filter_map(|line| line.strip_prefix("export "));
    for (name, value) in exports.flat_map(str::split_whitespace).filter_map(|pair| pair.split_once('=')) {
        command.env(name, value.replace("YOUR_KEY", "secret"));
    }
    let output = command.env_remove("ANTHROPIC_API_KEY").envs([("no_proxy", "*"), ("NO_PROXY", "*")]).output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn openai_package() {
    pytest("test_openai.py");
}

#[test]
fn anthropic_package() {
    pytest("test_anthropic.py");
}
