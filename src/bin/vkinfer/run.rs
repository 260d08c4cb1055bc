//! `vkinfer run`

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Result, ensure};
use vkinfer::{ChatOptions, Grammar, Message, Request, StopReason};

use crate::{
    WrongUsage,
    args::ModelArgs,
    conversation::{self, ConstraintArgs, TemplateArgs},
    drafts::DraftArgs,
    generation::Generation,
    input,
    printer::Printer,
    prompt::PromptArgs,
    reply::ReplyArgs,
    terminal,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompt: PromptArgs,
    /// Continue the text as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "system_prompt_file", "chat_template_file", "chat_template_kwargs", "reasoning"])]
    raw: bool,
    /// The start of the answer, which the model continues; it is not printed
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with_all = ["raw", "ConstraintArgs"])]
    prefill: Option<String>,
    /// A JSON list of functions that the model may call; each call is printed as a line of JSON
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    tools: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    constraint: ConstraintArgs,
    #[command(flatten)]
    template: TemplateArgs,
    #[command(flatten)]
    drafts: DraftArgs,
}

impl Args {
    fn chat_options(&self) -> Result<ChatOptions> {
        let model = &self.model.name;
        let mut options = self.template.options(model)?;
        options.constraint = self.constraint.constraint(model)?;
        options.prefill = self.prefill.as_deref().map(|text| self.prompt.unescaped(text)).unwrap_or_default();
        options.tools = self.tools.as_ref().map_or(Ok(Vec::new()), |path| conversation::read_tools(path, model))?;
        Ok(options)
    }

    fn text(&self) -> Result<String> {
        if let Some(text) = self.prompt.text(&self.model.name)? {
            return Ok(text);
        }
        let is_piped = !io::stdin().is_terminal();
        let text = if is_piped { input::read_text("-f", Path::new("-"), &self.model.name)? } else { String::new() };
        let problem = "there is no prompt; give some text with --prompt, -f FILE or a pipe, or use `vkinfer chat`";
        ensure!(!text.is_empty(), WrongUsage(problem.into()));
        Ok(text)
    }

    /// Returns whether it has warned. Scripts call `run -p` in `while read` loops, so the text stays unread.
    fn warn_of_unread_text(&self) -> bool {
        let is_read = !self.prompt.has_text() || self.prompt.names_stdin() || self.model.name.is_stdin();
        let is_dropped = !is_read && input::stdin_has_text();
        if is_dropped {
            tracing::warn!("standard input is left unread; add -f - to make it part of the prompt");
        }
        is_dropped
    }
}

pub fn main(args: Args) -> Result<()> {
    args.reply.sampling.check()?;
    let system = args.prompt.system(&args.model.name)?;
    let text = args.text()?;
    let chat = args.chat_options()?;
    let messages = Vec::from_iter(system.iter().map(Message::system).chain([Message::user(&text)]));
    let (file, gpus, (request, mut parsed)) = args.model.open(|file| {
        let tokenizer = file.tokenizer()?;
        let mut options = args.reply.options(file.recommended_sampling(), &args.prompt);
        let (request, parsed) = if args.raw {
            options.grammar = chat.constraint.as_ref().map(|it| Grammar::new(it, tokenizer)).transpose()?;
            (Request::new(tokenizer.encode_prompt(&text)?, options), None)
        } else {
            args.reply.chat_request(&tokenizer.prepare_chat(&messages, &chat)?, &options, &chat)
        };
        check_fits(request.prompt.len(), args.model.largest_context(file))?;
        Ok((request, parsed))
    })?;
    let prompt = request.prompt.clone();
    let mut loading = args.model.options(&gpus);
    loading.warm_up = Some(prompt.len());
    let model = args.drafts.load(&args.model.name, file, loading)?;
    let mut engine_options = args.drafts.engine_options();
    // No later request could reuse anything.
    engine_options.host_cache_bytes = 0;
    let mut engine = model.engine(&engine_options)?;
    check_fits(prompt.len(), engine.context())?;
    let has_warned = args.warn_of_unread_text();

    let start = Instant::now();
    let mut generation = Generation::start(&mut engine, request, || true)?;
    let prefill = start.elapsed();
    let tokenizer = model.tokenizer()?;
    match &mut parsed {
        Some(parsed) => Printer::default().print(parsed.shown(&mut generation), true)?,
        None => Printer::after(&prompt, tokenizer).print(&mut generation, !args.raw)?,
    }
    let decode = start.elapsed() - prefill;

    if generation.stop_reason == Some(StopReason::ContextFull) {
        tracing::warn!("the context is full, so the text is cut short; raise --ctx-size");
    }
    if generation.stop_reason == Some(StopReason::TokenLimit) && chat.constraint.is_some() {
        tracing::warn!("the answer is cut short, and may not have its form; raise --n-predict");
    }
    // The other end of a pipe may have been slow to write.
    if !has_warned {
        args.warn_of_unread_text();
    }
    generation.log_drafts();
    // The first token comes from the prompt's own step, and the one that ends the text counts.
    let generated = generation.tokens.len();
    let decoded = generation.drafts.tokens.saturating_sub(1);
    terminal::note(format_args!(
        "prompt: {} tokens, {:.1} tokens/s; reply: {generated} tokens, {:.1} tokens/s",
        prompt.len(),
        prompt.len() as f64 / prefill.as_secs_f64(),
        decoded as f64 / decode.as_secs_f64().max(1e-9),
    ));
    Ok(())
}

fn check_fits(tokens: usize, context: usize) -> Result<()> {
    ensure!(
        tokens <= context,
        "the prompt is too long: {tokens} tokens do not fit a context of {context}; shorten it, or raise --ctx-size"
    );
    Ok(())
}
