//! `vkinfer perplexity`, by llama-perplexity's method, so that the figures compare.

use std::{num::NonZeroUsize, path::PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;
use vkinfer::Session;

use crate::{
    WrongUsage,
    args::{self, ModelArgs},
    input,
    terminal::{self, out},
};

const DEFAULT_CHUNK: usize = 512;
/// The least that scores two tokens, as an uncertainty needs.
const LEAST_CHUNK: usize = 5;

#[derive(clap::Args)]
#[command(mut_arg("ctx_size", |it| it.help(format!("Tokens in a chunk [default: {DEFAULT_CHUNK}]"))))]
pub struct Args {
    /// The text, or - for standard input
    #[arg(short, long)]
    file: PathBuf,
    /// Score only the first N chunks
    #[arg(long, value_name = "N")]
    chunks: Option<NonZeroUsize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn main(args: Args) -> Result<()> {
    let text = input::read_text("-f", &args.file, &args.model.name)?;
    let (file, gpus, (begin, tokens)) = args.model.open(|file| {
        let tokenizer = file.tokenizer()?;
        let begin = tokenizer.begin_token();
        Ok((begin, Vec::from_iter(begin.into_iter().chain(tokenizer.encode(&text)?))))
    })?;
    let mut options = args.model.options(&gpus);
    let len = *options.context.get_or_insert(DEFAULT_CHUNK);
    ensure!(len >= LEAST_CHUNK, WrongUsage(format!("--ctx-size must be at least {LEAST_CHUNK} for perplexity")));
    let (name, found) = (args.file.display(), tokens.len());
    ensure!(found >= len, "-f {name} has {found} tokens, and a chunk takes {len}; give more text or lower --ctx-size");
    let chunks = (found / len).min(args.chunks.map_or(usize::MAX, usize::from));
    options.warm_up = Some(len / 2);
    let mut session = args::load(file, options)?.session()?;

    let mut losses = Vec::new();
    for (chunk, number) in tokens.chunks_exact(len).zip(1..=chunks) {
        let chunk = [&[begin.unwrap_or(chunk[0])], &chunk[1..]].concat();
        score(&mut session, &chunk, &mut losses)?;
        terminal::note(format_args!("chunk {number} of {chunks}: {:.4} so far", estimate(&losses).0));
    }
    let ((perplexity, uncertainty), scored) = (estimate(&losses), losses.len());
    if args.json {
        return terminal::json(&json!({
            "perplexity": perplexity, "uncertainty": uncertainty, "chunks": chunks, "context": len, "scored_tokens": scored,
        }));
    }
    Ok(out!("perplexity {perplexity:.4} +/- {uncertainty:.4}, over {scored} tokens in {chunks} chunks of {len}")?)
}

/// Adds the negative log-likelihood of each token in the second half. The first half is only context.
fn score(session: &mut Session, chunk: &[u32], losses: &mut Vec<f64>) -> Result<()> {
    let (context, scored) = chunk.split_at(chunk.len() / 2);
    session.rewind(0);
    session.feed(context)?;
    let mut following = scored[1..].iter();
    // Feeding the last token as well checks that the model knows it.
    Ok(session.feed_with_logits(scored, |logits| {
        if let Some(&next) = following.next() {
            let peak = logits.iter().copied().fold(f32::MIN, f32::max);
            let total: f64 = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum();
            losses.push(total.ln() - f64::from(logits[next as usize] - peak));
        }
    })?)
}

/// The perplexity and its standard error.
fn estimate(losses: &[f64]) -> (f64, f64) {
    let count = losses.len() as f64;
    let mean = losses.iter().sum::<f64>() / count;
    let variance = losses.iter().map(|loss| (loss - mean).powi(2)).sum::<f64>() / (count - 1.0);
    (mean.exp(), mean.exp() * (variance / count).sqrt())
}
