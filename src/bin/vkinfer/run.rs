//! `vkinfer run`

use std::{
    io::{self, IsTerminal, Write},
    time::Instant,
};

use anyhow::Result;
use vkinfer::{GenerateOptions, Message, Sampler, Sampling, StopReason};

use crate::{
    args::{self, ModelArgs},
    terminal,
};

#[derive(clap::Args)]
pub struct Args {
    /// The question, or with --raw the text to continue
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Instructions that come before the question
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the text as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to generate; -1 goes on until the model stops
    #[arg(short, long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    n_predict: i64,
    #[command(flatten)]
    model: ModelArgs,
    /// Higher is more varied; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = Sampling::default().temperature, help_heading = "Sampling")]
    temp: f32,
    /// Keep this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N", default_value_t = Sampling::default().top_k, help_heading = "Sampling")]
    top_k: usize,
    /// Keep the fewest tokens whose probabilities add up to this
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p, help_heading = "Sampling")]
    top_p: f32,
    /// Drop tokens less likely than this share of the likeliest
    #[arg(long, value_name = "P", default_value_t = Sampling::default().min_p, help_heading = "Sampling")]
    min_p: f32,
    /// Make the run repeat [default: random]
    #[arg(short, long, help_heading = "Sampling")]
    seed: Option<u64>,
}

pub fn main(args: Args) -> Result<()> {
    let mut options = GenerateOptions::default();
    options.max_tokens = args.n_predict.try_into().ok();
    let sampling = &mut options.sampling;
    (sampling.temperature, sampling.top_k, sampling.top_p) = (args.temp, args.top_k, args.top_p);
    (sampling.min_p, sampling.seed) = (args.min_p, args.seed);
    if let Err(error) = Sampler::new(sampling) {
        clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{error}\n")).exit();
    }

    let (file, gpus, prompt) = args.model.open(|file| {
        let messages = Vec::from_iter(args.system.iter().map(Message::system).chain([Message::user(&args.prompt)]));
        let tokenizer = file.tokenizer()?;
        Ok(if args.raw { tokenizer.encode_prompt(&args.prompt) } else { tokenizer.encode_chat(&messages) }?)
    })?;
    let mut loading = args.model.options(&gpus);
    loading.warm_up = Some(prompt.len());
    let mut session = args::load(file, loading)?.session()?;

    let start = Instant::now();
    let mut generation = session.generate(&prompt, &options)?;
    let prefill = start.elapsed();
    let mut stdout = io::stdout();
    for piece in &mut generation {
        let piece = piece?;
        stdout.write_all(if stdout.is_terminal() { terminal::escape(&piece) } else { piece }.as_bytes())?;
        stdout.flush()?;
    }
    let decode = start.elapsed() - prefill;
    writeln!(stdout)?;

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
