//! The command line. Results go to standard output, and everything else to standard error.

mod args;
mod bench;
mod bench_load;
mod chat;
mod check;
mod completions;
mod conversation;
mod devices;
mod drafts;
mod generation;
mod hints;
mod input;
mod inspect;
mod kernels;
mod kv_cache;
mod llama_cpp;
mod logging;
mod logits;
mod model_name;
mod outputs;
mod parallel_runs;
mod parsed_reply;
mod perplexity;
mod plan;
mod printer;
mod prompt;
mod reply;
mod reply_runs;
mod report;
mod rope;
mod run;
mod runs;
#[cfg(feature = "server")]
mod serve;
mod terminal;
mod tokenize;
mod tune;

use std::{io, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand};

/// Runs language models on any mix of Vulkan GPUs.
#[derive(Parser)]
#[command(version, args_override_self = true, after_help = "llama-cli's flags work too, with or without a command.")]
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
    /// Answer OpenAI's and Anthropic's clients over HTTP
    #[cfg(feature = "server")]
    Serve(serve::Args),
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
    match execute() {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads the output has had enough, as `head` does.
        Err(error) if error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let message = if error.is::<vkinfer::Error>() { hints::with_flags(&error) } else { error.to_string() };
            terminal::note(format_args!("error: {message}"));
            ExitCode::from(if error.is::<WrongUsage>() { 2 } else { 1 })
        }
    }
}

fn execute() -> Result<()> {
    let mut program = Cli::command().mut_subcommands(llama_cpp::document);
    program.build();
    let translated = llama_cpp::translate(&program, std::env::args_os())?;
    let matches = program.get_matches_from(translated.arguments);
    let cli = Cli::from_arg_matches(&matches)?;
    translated.notes.iter().for_each(terminal::note);
    matches.subcommand().map_or(Ok(()), |(_, flags)| outputs::check(flags))?;
    let _trace = logging::start(cli.verbose, cli.trace.as_deref())?;
    match cli.command {
        Command::Run(args) => run::main(args),
        Command::Chat(args) => chat::main(args),
        #[cfg(feature = "server")]
        Command::Serve(args) => serve::main(args),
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
    }
}
