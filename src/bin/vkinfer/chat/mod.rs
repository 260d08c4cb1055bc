//! `vkinfer chat`

mod lines;

use std::{
    iter, process,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::{Result, bail, ensure};
use vkinfer::{ChatOptions, ChatPrompt, Engine, Error, GenerateOptions, Message, StopReason, Tokenizer};

use self::lines::Lines;
use crate::{
    WrongUsage,
    args::ModelArgs,
    conversation::{ConstraintArgs, TemplateArgs},
    drafts::DraftArgs,
    generation::Generation,
    input,
    printer::Printer,
    prompt::PromptArgs,
    reply::ReplyArgs,
    terminal,
};

/// Set while a reply may go on. Ctrl-C clears it, or else ends the program.
static REPLYING: AtomicBool = AtomicBool::new(false);

/// What shells report for a program that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

const HELP: &str = "\
/undo          forgets the last question and its reply
/clear         starts afresh
/quit, /exit   ends the chat, as Ctrl-D does
//word         sends /word to the model
Ctrl-C         stops a reply
Alt-Enter      starts a new line, as \\ at the end of a line does";

#[derive(clap::Args)]
#[command(mut_arg("prompt", |flag| flag.help("The first message")))]
#[command(mut_arg("file", |flag| flag.help("Read the first message from this file; with -p, what follows that text")))]
pub struct Args {
    #[command(flatten)]
    prompt: PromptArgs,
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

pub fn main(args: Args) -> Result<()> {
    args.reply.sampling.check()?;
    input::claim_stdin(&args.model.name, "the conversation", "give the model as a file")?;
    ensure!(!args.prompt.names_stdin(), WrongUsage("standard input carries the conversation; name a file".into()));
    let system = args.prompt.system(&args.model.name)?.map(Message::system);
    let first = args.prompt.text(&args.model.name)?;
    let mut rendering = args.template.options(&args.model.name)?;
    rendering.constraint = args.constraint.constraint(&args.model.name)?;
    // A template that cannot work should say so before the wait for the weights.
    let trial = Vec::from_iter(system.iter().cloned().chain([Message::user("Hello")]));
    let (file, gpus, _) = args.model.open(|file| Ok(file.tokenizer()?.prepare_chat(&trial, &rendering)?))?;
    let options = args.reply.options(file.recommended_sampling(), &args.prompt);
    let model = args.drafts.load(&args.model.name, file, args.model.options(&gpus))?;
    let engine = model.engine(&args.drafts.engine_options())?;

    // The line editor installs a handler of its own for Ctrl-C, so ours must come after it.
    let lines = Lines::open()?;
    ctrlc::set_handler(|| {
        if !REPLYING.swap(false, Relaxed) {
            process::exit(INTERRUPTED);
        }
    })?;
    if lines.is_typed() {
        terminal::note("Ctrl-C stops a reply, Ctrl-D ends the chat, and /help says more.");
    }
    let mut chat = Chat {
        tokenizer: model.tokenizer()?,
        flags: &args.reply,
        engine,
        options,
        rendering,
        lines,
        system,
        turns: Vec::new(),
    };
    first.map_or(Ok(()), |question| chat.answer(question))?;
    chat.converse()
}

/// Whether a line starts with `/word`. A path, such as `/etc/hosts`, is no command.
fn is_command(line: &str) -> bool {
    let word = line.split_whitespace().next().and_then(|first| first.strip_prefix('/')).unwrap_or_default();
    !word.is_empty() && word.chars().all(|letter| letter.is_alphanumeric() || "_-?".contains(letter))
}

struct Chat<'a> {
    tokenizer: &'a Tokenizer,
    flags: &'a ReplyArgs,
    engine: Engine,
    options: GenerateOptions,
    rendering: ChatOptions,
    lines: Lines,
    system: Option<Message>,
    /// Each question with its reply.
    turns: Vec<[Message; 2]>,
}

impl Chat<'_> {
    fn converse(&mut self) -> Result<()> {
        while let Some(line) = self.lines.next()? {
            match line.trim() {
                "" => {}
                "/exit" | "/quit" => break,
                "/help" | "/?" => terminal::note(HELP),
                "/clear" => self.turns.clear(),
                "/undo" => terminal::note(match self.turns.pop() {
                    Some(_) => "the last question and its reply are forgotten",
                    None => "there is nothing to undo",
                }),
                text if is_command(text) => terminal::note(format_args!(
                    "{text} is no command, and was not sent; see /help, or send it as /{text}"
                )),
                text if text.strip_prefix('/').is_some_and(is_command) => self.answer(text[1..].to_owned())?,
                _ => self.answer(line)?,
            }
        }
        Ok(())
    }

    /// A question that gets no reply is not remembered.
    fn answer(&mut self, question: String) -> Result<()> {
        let question = Message::user(question);
        let prompt = match self.make_room(&question) {
            Ok(prompt) => prompt,
            // Whoever types can try again, and would lose the conversation otherwise.
            Err(error) if self.lines.is_typed() => {
                terminal::note(error);
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        REPLYING.store(true, Relaxed);
        let reply = self.reply(&prompt);
        REPLYING.store(false, Relaxed);
        self.turns.extend(reply?.map(|reply| [question, reply]));
        Ok(())
    }

    /// The conversation without its oldest turns, and then the question.
    fn prompt(&self, dropped: usize, question: &Message) -> Result<ChatPrompt> {
        let messages = self.system.iter().chain(self.turns[dropped..].as_flattened()).chain([question]);
        Ok(self.tokenizer.prepare_chat(&Vec::from_iter(messages.cloned()), &self.rendering)?)
    }

    /// The prompt for a question. If that does not fit, the user may drop the oldest turns.
    fn make_room(&mut self, question: &Message) -> Result<ChatPrompt> {
        let whole = self.prompt(0, question)?;
        let context = self.engine.context();
        if whole.tokens.len() <= context {
            return Ok(whole);
        }
        // What is kept must be computed again, so a quarter is freed: for the reply, and for some turns to come.
        let mut dropped = 0;
        let mut shorter = whole.clone();
        while shorter.tokens.len() > context - context / 4 && dropped < self.turns.len() {
            dropped += 1;
            shorter = self.prompt(dropped, question)?;
        }
        let offer = format!("The context is full. Drop the oldest {dropped} of {} turns?", self.turns.len());
        if shorter.tokens.len() <= context && self.lines.confirm(&offer) {
            self.turns.drain(..dropped);
            return Ok(shorter);
        }
        bail!(
            "the context is full: this message would take the conversation to {} tokens of {context}; \
             shorten it, start afresh with /clear, or raise --ctx-size",
            whole.tokens.len()
        )
    }

    /// Prints the reply, and returns as much of it as came before any Ctrl-C.
    fn reply(&mut self, prompt: &ChatPrompt) -> Result<Option<Message>> {
        let (request, mut parsed) = self.flags.chat_request(prompt, &self.options, &self.rendering);
        let mut generation = match Generation::start(&mut self.engine, request, || REPLYING.load(Relaxed)) {
            Err(Error::Cancelled) => return Ok(None),
            generation => generation?,
        };
        tracing::info!(
            "prompt: {} tokens, {} of them already in the cache",
            prompt.tokens.len(),
            generation.reused_tokens
        );
        let pieces = iter::from_fn(|| if REPLYING.load(Relaxed) { generation.next() } else { None });
        match &mut parsed {
            Some(parsed) => Printer::default().print(parsed.shown(pieces), true)?,
            None => Printer::after(&prompt.tokens, self.tokenizer).print(pieces, true)?,
        }
        generation.log_drafts();
        if generation.stop_reason == Some(StopReason::ContextFull) {
            tracing::warn!("the context is full, so the reply is cut short; raise --ctx-size for longer ones");
        }
        if generation.tokens.is_empty() && !REPLYING.load(Relaxed) {
            return Ok(None);
        }
        if let Some(parsed) = parsed {
            return Ok(Some(parsed.message));
        }
        let mut reply = self.tokenizer.decode(&generation.tokens);
        reply.truncate(self.options.stop.iter().filter_map(|stop| reply.find(stop)).min().unwrap_or(reply.len()));
        Ok(Some(Message::assistant(reply)))
    }
}
