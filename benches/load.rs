//! Runs `vkinfer bench-load` on a generated model of 2.2 GiB. Arguments are passed on to it.
//!
//!     cargo bench --bench load -- --device 0,1

use std::{
    io,
    process::{Command, ExitCode},
};

fn main() -> io::Result<ExitCode> {
    let arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let status = Command::new(env!("CARGO_BIN_EXE_vkinfer"))
        .args(["bench-load", "--generated", "big"])
        .args(arguments)
        // Not the system's temporary folder, which is often in RAM.
        .env("TMPDIR", env!("CARGO_TARGET_TMPDIR"))
        .status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
