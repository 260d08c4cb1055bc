//! What `run` and `chat` share: the flags that shape a reply, and its way to standard output.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use vkinfer::{GenerateOptions, Sampler, Sampling};

use crate::{WrongUsage, terminal};

#[derive(clap::Args)]
pub struct ReplyArgs {
    /// The most tokens to generate; -1 goes on until the model stops
    #[arg(short, long, value_name = "N", default_value_t = -1, allow_negative_numbers = true, help_heading = "Sampling")]
    n_predict: i64,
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

impl ReplyArgs {
    pub fn options(&self) -> Result<GenerateOptions> {
        let mut options = GenerateOptions::default();
        options.max_tokens = self.n_predict.try_into().ok();
        let sampling = &mut options.sampling;
        (sampling.temperature, sampling.top_k, sampling.top_p) = (self.temp, self.top_k, self.top_p);
        (sampling.min_p, sampling.seed) = (self.min_p, self.seed);
        Sampler::new(sampling).map_err(|error| WrongUsage(error.to_string()))?;
        Ok(options)
    }
}

/// Prints each piece as it comes, and then a newline. An answer starts a line, so it loses the space
/// that some vocabularies put before every word. A continuation keeps it.
pub fn print(pieces: impl Iterator<Item = vkinfer::Result<String>>, is_answer: bool) -> Result<()> {
    let mut stdout = io::stdout();
    for (index, piece) in pieces.enumerate() {
        let piece = piece?;
        let piece = piece.strip_prefix(' ').filter(|_| is_answer && index == 0).unwrap_or(&piece);
        write!(stdout, "{}", if stdout.is_terminal() { terminal::escape(piece) } else { piece.to_owned() })?;
        stdout.flush()?;
    }
    Ok(writeln!(stdout)?)
}
