//! The flags that shape a reply in `run` and `chat`, and that are the defaults of `serve`.

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use vkinfer::{ChatOptions, ChatPrompt, ControlTokens, GenerateOptions, Request, Sampler, Sampling};

use crate::{WrongUsage, hints, parsed_reply::ParsedReply, prompt::PromptArgs};

#[derive(clap::Args)]
pub struct ReplyArgs {
    #[command(flatten)]
    pub sampling: SamplingArgs,
    /// End the reply before this text; may be given several times
    #[arg(short = 'r', long, visible_alias = "reverse-prompt", value_name = "TEXT", value_parser = NonEmptyStringValueParser::new(), allow_hyphen_values = true, help_heading = "Sampling")]
    stop: Vec<String>,
    /// Show control tokens
    #[arg(long, help_heading = "Sampling")]
    pub special: bool,
}

#[derive(clap::Args)]
pub struct SamplingArgs {
    /// The most tokens to generate; -1 goes on until the model stops
    #[arg(short, long, visible_alias = "predict", value_name = "N", default_value_t = -1, allow_negative_numbers = true, help_heading = "Sampling")]
    n_predict: i64,
    /// Higher is more varied; 0 always takes the likeliest token [default: the model's, or 0.8]
    #[arg(long, visible_alias = "temperature", value_name = "T", help_heading = "Sampling")]
    temp: Option<f32>,
    /// Keep this many of the likeliest tokens; 0 keeps all [default: the model's, or 40]
    #[arg(long, value_name = "N", value_parser = count_or_all, allow_negative_numbers = true, help_heading = "Sampling")]
    top_k: Option<usize>,
    /// Keep the fewest tokens whose probabilities add up to this [default: the model's, or 0.95]
    #[arg(long, value_name = "P", help_heading = "Sampling")]
    top_p: Option<f32>,
    /// Drop tokens less likely than this share of the likeliest [default: the model's, or 0.05]
    #[arg(long, value_name = "P", help_heading = "Sampling")]
    min_p: Option<f32>,
    /// Divide the logits of recent tokens by this [default: the model's, or 1]
    #[arg(long, value_name = "N", help_heading = "Sampling")]
    repeat_penalty: Option<f32>,
    /// Take this from the logits of recent tokens [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = "Sampling")]
    presence_penalty: Option<f32>,
    /// The same, for each time that a token came [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = "Sampling")]
    frequency_penalty: Option<f32>,
    /// How many tokens are recent; -1 is all [default: the model's, or 64]
    #[arg(long, value_name = "N", value_parser = count_or_all, allow_negative_numbers = true, help_heading = "Sampling")]
    repeat_last_n: Option<usize>,
    /// Make the run repeat; -1 is random
    #[arg(short, long, default_value = "-1", value_parser = seed, allow_negative_numbers = true, help_heading = "Sampling")]
    seed: Seed,
    /// Add to a token's logit, as in 15043+1 or 15043-inf; may be given several times
    #[arg(short, long, value_name = "TOKEN+BIAS", value_parser = logit_bias, help_heading = "Sampling")]
    logit_bias: Vec<(u32, f32)>,
    /// Go on where the model ends its text
    #[arg(long, help_heading = "Sampling")]
    ignore_eos: bool,
}

#[derive(Clone, Copy)]
struct Seed(Option<u64>);

fn seed(text: &str) -> Result<Seed, std::num::ParseIntError> {
    (text != "-1").then(|| text.parse()).transpose().map(Seed)
}

fn count_or_all(text: &str) -> Result<usize, std::num::ParseIntError> {
    if text == "-1" { Ok(usize::MAX) } else { text.parse() }
}

fn logit_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let halves = text.find(['+', '-']).map(|sign| text.split_at(sign));
    let pair = halves.and_then(|(token, bias)| token.parse().ok().zip(bias.parse().ok()));
    pair.ok_or("write a token's id, a sign and a number, such as 15043+1")
}

impl ReplyArgs {
    pub fn options(&self, recommended: Sampling, prompt: &PromptArgs) -> GenerateOptions {
        let mut options = self.sampling.options(recommended);
        options.stop = self.stop.iter().map(|text| prompt.unescaped(text)).collect();
        options.control_tokens = if self.special { ControlTokens::Shown } else { ControlTokens::Reasoning };
        options
    }

    /// The request for a reply to `prompt`, and its parser if its text cannot be shown as it is.
    pub fn chat_request(
        &self,
        prompt: &ChatPrompt,
        options: &GenerateOptions,
        chat: &ChatOptions,
    ) -> (Request, Option<ParsedReply>) {
        let parsed = ParsedReply::new(prompt, chat).filter(|_| !self.special);
        let mut request = Request::chat(prompt, options);
        // Only a parser wants the markup.
        if parsed.is_none() {
            request.options.control_tokens = options.control_tokens;
        }
        (request, parsed)
    }
}

impl SamplingArgs {
    /// Refuses a value that is out of range, before any wait for the model.
    pub fn check(&self) -> Result<()> {
        Sampler::new(&self.sampling(Sampling::default())).map_err(|error| WrongUsage(hints::with_flags(&error)))?;
        Ok(())
    }

    pub fn options(&self, recommended: Sampling) -> GenerateOptions {
        let mut options = GenerateOptions::default();
        options.max_tokens = self.n_predict.try_into().ok();
        options.sampling = self.sampling(recommended);
        options.ignore_end = self.ignore_eos;
        options
    }

    fn sampling(&self, mut sampling: Sampling) -> Sampling {
        sampling.temperature = self.temp.unwrap_or(sampling.temperature);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.repeat_penalty = self.repeat_penalty.unwrap_or(sampling.repeat_penalty);
        sampling.presence_penalty = self.presence_penalty.unwrap_or(sampling.presence_penalty);
        sampling.frequency_penalty = self.frequency_penalty.unwrap_or(sampling.frequency_penalty);
        sampling.penalty_window = self.repeat_last_n.unwrap_or(sampling.penalty_window);
        sampling.logit_bias = self.logit_bias.clone();
        sampling.seed = self.seed.0;
        sampling
    }
}
