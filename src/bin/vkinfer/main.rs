//! The command line. Results go to standard output, and everything else to standard error.

mod args;
mod bench;
mod bench_load;
mod chat;
mod check;
mod completions;
mod devices;
mod input;
mod inspect;
mod kernels;
mod logging;
mod logits;
mod perplexity;
mod plan;
mod reply;
mod report;
mod run;
mod runs;
mod terminal;
mod tokenize;
mod tune;

use std::{ffi::OsString, io, path::PathBuf, process::ExitCode};

use clap::{ArgAction, Parser, Subcommand};

/// Runs language models on any mix of Vulkan GPUs.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Say what is placed where, and why; twice for more
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Diagnostics")]
    verbose: u8,
    /// Write a timeline that ui.perfetto.dev opens
    #[arg(long, global = true, value_name = "FILE", help_heading = "Diagnostics")]
    trace: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt
    Run(run::Args),
    /// Hold a conversation
    Chat(chat::Args),
    /// Show a model's settings and sizes, and whether it can run
    Inspect(inspect::Args),
    /// Print standard input as a JSON list of token ids
    Tokenize(tokenize::Args),
    /// List the Vulkan devices, and say which would be used
    Devices(devices::Args),
    /// Show where a model would go, without reading its weights
    Plan(plan::Args),
    /// Write the logits at every position to a NumPy file
    Logits(logits::Args),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::Args),
    /// Measure tokens a second
    Bench(bench::Args),
    /// Measure how fast a model loads
    BenchLoad(bench_load::Args),
    /// Find the fastest kernels for a model on these GPUs, and remember them
    Tune(tune::Args),
    /// Check every kernel on these GPUs against the CPU
    Check(check::Args),
    /// Measure and check everything about these GPUs, with no model or network
    Report(report::Args),
    /// Show the driver's statistics for each kernel
    Kernels(kernels::Args),
    /// Print a script that completes these commands in a shell
    Completions(completions::Args),
}

/// A mistake in the flags that their parser cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct WrongUsage(String);

fn main() -> ExitCode {
    let cli = Cli::parse_from(arguments());
    let outcome = logging::start(cli.verbose, cli.trace.as_deref()).and_then(|_trace| match cli.command {
        Command::Run(args) => run::main(args),
        Command::Chat(args) => chat::main(args),
        Command::Inspect(args) => inspect::main(args),
        Command::Tokenize(args) => tokenize::main(args),
        Command::Devices(args) => devices::main(args),
        Command::Plan(args) => plan::main(args),
        Command::Logits(args) => logits::main(args),
        Command::Perplexity(args) => perplexity::main(args),
        Command::Bench(args) => bench::main(args),
        Command::BenchLoad(args) => bench_load::main(args),
        Command::Tune(args) => tune::main(args),
        Command::Check(args) => check::main(args),
        Command::Report(args) => report::main(args),
        Command::Kernels(args) => kernels::main(args),
        Command::Completions(args) => completions::main(args),
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads the output has had enough, as `head` does.
        Err(error) if error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            terminal::note(format_args!("error: {error}"));
            ExitCode::from(if error.is::<WrongUsage>() { 2 } else { 1 })
        }
    }
}

/// The arguments, with llama.cpp's one-dash abbreviations spelt out, which clap cannot parse.
fn arguments() -> Vec<OsString> {
    const SHORT: [(&str, &str); 3] = [("-ngl", "--n-gpu-layers"), ("-ts", "--tensor-split"), ("-dev", "--device")];
    let mut arguments = Vec::<OsString>::new();
    for argument in std::env::args_os() {
        let is_text = arguments.last().is_some_and(|flag| ["-p", "--prompt", "--system"].iter().any(|it| flag == it));
        let long = SHORT.iter().find(|(short, _)| argument == *short && !is_text);
        arguments.push(long.map_or(argument, |(_, long)| long.into()));
    }
    arguments
}
