//! `vkinfer chat`

use std::{
    io::{self, IsTerminal},
    iter, process,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::{Result, anyhow};
use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};
use vkinfer::{Error, GenerateOptions, Message, Session, StopReason, Tokenizer};

use crate::{
    args::{self, ModelArgs},
    input,
    reply::{self, ReplyArgs},
    terminal,
};

/// Set while a reply may go on. Ctrl-C clears it, or else ends the program.
static REPLYING: AtomicBool = AtomicBool::new(false);

/// What shells report for a program that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

#[derive(clap::Args)]
pub struct Args {
    /// Instructions for the whole conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    reply: ReplyArgs,
}

pub fn main(args: Args) -> Result<()> {
    let options = args.reply.options()?;
    input::claim_stdin(&args.model.name, "the conversation", "give the model as a file")?;
    let opening = Vec::from_iter(args.system.iter().map(Message::system));
    // A template that cannot work should say so before the wait for the weights.
    let trial = [&opening[..], &[Message::user("Hello")]].concat();
    let (file, gpus, _) = args.model.open(|file| Ok(file.tokenizer()?.encode_chat(&trial)?))?;
    let model = args::load(file, args.model.options(&gpus))?;
    let mut chat =
        Chat { tokenizer: model.tokenizer()?, session: model.session()?, options, messages: opening.clone() };

    let canceller = chat.session.canceller();
    ctrlc::set_handler(move || {
        if !REPLYING.swap(false, Relaxed) {
            process::exit(INTERRUPTED);
        }
        canceller.cancel();
    })?;
    let mut lines = Lines::open()?;
    while let Some(line) = lines.next()? {
        match line.trim() {
            "" => {}
            "/exit" => break,
            "/clear" => chat.messages.clone_from(&opening),
            _ => match chat.answer(line) {
                Err(error) if lines.is_typed() && error.is::<NoRoom>() => terminal::note(error),
                outcome => outcome?,
            },
        }
    }
    Ok(())
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the context is full: this message would take the conversation to {needed} tokens of {context}; \
     shorten it, start afresh with /clear, or raise --ctx-size"
)]
struct NoRoom {
    needed: usize,
    context: usize,
}

struct Chat<'a> {
    tokenizer: &'a Tokenizer,
    session: Session,
    options: GenerateOptions,
    messages: Vec<Message>,
}

impl Chat<'_> {
    /// A question that gets no reply is not remembered.
    fn answer(&mut self, question: String) -> Result<()> {
        let mut messages = [&self.messages[..], &[Message::user(question)]].concat();
        let prompt = self.tokenizer.encode_chat(&messages)?;
        let (needed, context) = (prompt.len(), self.session.context());
        if needed > context {
            return Err(NoRoom { needed, context }.into());
        }
        let reused = iter::zip(self.session.tokens(), &prompt).take_while(|(held, wanted)| held == wanted).count();
        tracing::info!("prompt: {needed} tokens, {reused} of them already in the cache");

        REPLYING.store(true, Relaxed);
        let reply = self.reply(&prompt);
        REPLYING.store(false, Relaxed);
        if let Some(reply) = reply? {
            messages.push(Message::assistant(reply));
            self.messages = messages;
        }
        Ok(())
    }

    /// Prints the reply, and returns as much of it as came before any Ctrl-C.
    fn reply(&mut self, prompt: &[u32]) -> Result<Option<String>> {
        let mut generation = match self.session.generate(prompt, &self.options) {
            Err(Error::Cancelled) => return Ok(None),
            generation => generation?,
        };
        let pieces = iter::from_fn(|| if REPLYING.load(Relaxed) { generation.next() } else { None });
        reply::print(pieces.take_while(|piece| !matches!(piece, Err(Error::Cancelled))), true)?;
        if generation.stop_reason() == Some(StopReason::ContextFull) {
            tracing::warn!(
                "the context is full, so the reply is cut short; start afresh with /clear, or raise --ctx-size"
            );
        }
        let was_stopped_at_once = generation.tokens().is_empty() && !REPLYING.load(Relaxed);
        Ok((!was_stopped_at_once).then(|| self.tokenizer.decode(generation.tokens())))
    }
}

/// The user's messages, one a line.
enum Lines {
    Typed(Box<DefaultEditor>),
    Piped(io::Lines<io::StdinLock<'static>>),
}

impl Lines {
    fn open() -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Piped(io::stdin().lines()));
        }
        terminal::note("Ctrl-C stops a reply, /clear starts afresh, and /exit or Ctrl-D ends the chat.");
        // Editing goes to the terminal itself, so that standard output has only the replies.
        let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
        Ok(Self::Typed(Box::new(DefaultEditor::with_config(config)?)))
    }

    fn is_typed(&self) -> bool {
        matches!(self, Self::Typed(_))
    }

    fn next(&mut self) -> Result<Option<String>> {
        match self {
            Self::Typed(editor) => match editor.readline("> ") {
                Ok(line) => Ok(Some(line)),
                Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
                Err(ReadlineError::Eof) => Ok(None),
                Err(error) => Err(anyhow!("cannot read the terminal: {error}")),
            },
            Self::Piped(lines) => {
                let line = lines.next().transpose().map_err(|error| input::unreadable(input::STDIN, error))?;
                Ok(line.map(|line| input::without_mark(&line).to_owned()))
            }
        }
    }
}
