//! `vkinfer run`

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::Result;
use vkinfer::{Message, StopReason};

use crate::{
    WrongUsage,
    args::{self, ModelArgs},
    input,
    reply::{self, ReplyArgs},
    terminal,
};

#[derive(clap::Args)]
pub struct Args {
    /// The question, or with --raw the text to continue [default: standard input]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from this file
    #[arg(short, long, conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// Instructions that come before the question
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the text as it is, without the chat template
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    reply: ReplyArgs,
}

impl Args {
    fn text(&self) -> Result<String> {
        let text = match (&self.prompt, &self.file) {
            (Some(prompt), _) => return Ok(prompt.clone()),
            (_, Some(file)) => input::read_text(file, &self.model.name)?,
            _ if io::stdin().is_terminal() => String::new(),
            _ => input::read_text(Path::new("-"), &self.model.name)?,
        };
        if text.is_empty() {
            let problem = "there is no prompt; give some text with --prompt, -f FILE or a pipe, or use `vkinfer chat`";
            return Err(WrongUsage(problem.into()).into());
        }
        Ok(text)
    }
}

pub fn main(args: Args) -> Result<()> {
    let (options, text) = (args.reply.options()?, args.text()?);
    let (file, gpus, prompt) = args.model.open(|file| {
        let messages = Vec::from_iter(args.system.iter().map(Message::system).chain([Message::user(&text)]));
        let tokenizer = file.tokenizer()?;
        Ok(if args.raw { tokenizer.encode_prompt(&text) } else { tokenizer.encode_chat(&messages) }?)
    })?;
    let mut loading = args.model.options(&gpus);
    loading.warm_up = Some(prompt.len());
    let mut session = args::load(file, loading)?.session()?;

    let start = Instant::now();
    let mut generation = session.generate(&prompt, &options)?;
    let prefill = start.elapsed();
    reply::print(&mut generation, !args.raw)?;
    let decode = start.elapsed() - prefill;

    if generation.stop_reason() == Some(StopReason::ContextFull) {
        tracing::warn!("the context is full, so the text is cut short; raise --ctx-size");
    }
    // The first token comes from the prompt's own step, and the one that ends the text takes one.
    let generated = generation.tokens().len();
    let steps = session.tokens().len() - prompt.len();
    terminal::note(format_args!(
        "prompt: {} tokens, {:.1} tokens/s; reply: {generated} tokens, {:.1} tokens/s",
        prompt.len(),
        prompt.len() as f64 / prefill.as_secs_f64(),
        steps as f64 / decode.as_secs_f64().max(1e-9),
    ));
    Ok(())
}
