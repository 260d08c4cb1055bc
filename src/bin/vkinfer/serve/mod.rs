//! `vkinfer serve`
//!
//! One thread answers HTTP, a few make prompts, and one runs the engine. Each protocol is a file that reads its
//! requests and writes its replies.

mod chat_completions;
mod completions;
mod connections;
mod embeddings;
mod error;
mod generation;
mod guard;
mod messages;
mod metrics;
mod request;
mod responses;
mod responses_input;
mod routes;
mod worker;

use std::{
    net::{SocketAddr, TcpListener},
    num::NonZeroUsize,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use clap::builder::NonEmptyStringValueParser;
use parking_lot::RwLock;
use tokio::sync::{Semaphore, oneshot};
use vkinfer::{ChatOptions, EngineOptions, GenerateOptions, Model, internal};

use self::{guard::Guard, metrics::Metrics, worker::Worker};
use crate::{args::ModelArgs, conversation::TemplateArgs, drafts::DraftArgs, reply::SamplingArgs, terminal::out};

/// Rendering and tokenizing take the processor from the engine, so few run at once.
const PROMPT_THREADS: usize = 4;
const MOST_DEFAULT_CACHE_BYTES: usize = 8 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; 0.0.0.0 is every one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", help_heading = "Server")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8080, help_heading = "Server")]
    port: u16,
    /// Requests that run at once, and share the context; -1 is the default
    #[arg(long, value_name = "N", default_value = "4", value_parser = parallel, allow_negative_numbers = true, help_heading = "Server")]
    parallel: NonZeroUsize,
    /// The model's name for clients [default: that of its file]
    #[arg(short, long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new(), help_heading = "Server")]
    alias: Option<String>,
    /// What clients must send, as a bearer token or in x-api-key; several have commas between them
    #[arg(long, value_name = "KEY", env = "VKINFER_API_KEY", hide_env_values = true, value_delimiter = ',', value_parser = NonEmptyStringValueParser::new(), help_heading = "Server")]
    api_key: Vec<String>,
    /// On loopback, also accept this name in a request's Host; * is any
    #[arg(long, value_name = "NAME", value_delimiter = ',', help_heading = "Server")]
    allow_host: Vec<String>,
    /// Let the web pages of this origin call, such as https://chat.example.org; * is any
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', help_heading = "Server")]
    allow_origin: Vec<String>,
    /// Requests that may wait for their turn; more get 429
    #[arg(long, value_name = "N", default_value_t = 256, help_heading = "Server")]
    max_queue: u16,
    /// Close a connection that sends or takes nothing for so long, while no reply is being computed for it
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..), help_heading = "Server")]
    timeout: u32,
    /// MiB of RAM for conversations that leave the KV cache; -1 is no limit [default: 8192, or half of what is free]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(i32).range(-1..), allow_negative_numbers = true, help_heading = "Server")]
    cache_ram: Option<i32>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    template: TemplateArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    drafts: DraftArgs,
}

fn parallel(text: &str) -> Result<NonZeroUsize, std::num::ParseIntError> {
    if text == "-1" { "4" } else { text }.parse()
}

impl Args {
    fn engine_options(&self) -> EngineOptions {
        let mut options = self.drafts.engine_options();
        options.host_cache_bytes = match self.cache_ram {
            Some(mib) => usize::try_from(mib).map_or(usize::MAX / 2, |mib| mib << 20),
            None => MOST_DEFAULT_CACHE_BYTES.min(internal::available_memory() / 2),
        };
        options
    }
}

/// What the handlers and the engine's thread share.
struct Server {
    name: String,
    /// The defaults of every conversation.
    chat: ChatOptions,
    /// `None` while the model is being loaded. Only the threads that make prompts keep the lock for long.
    loaded: RwLock<Option<Loaded>>,
    commands: mpsc::Sender<worker::Command>,
    /// A permit for each request that may run or wait.
    places: Arc<Semaphore>,
    timeout: Duration,
    guard: Guard,
    metrics: Metrics,
}

struct Loaded {
    model: Model,
    context: usize,
    vocabulary: usize,
    /// The model's recommendations, and the flags that overrule them.
    defaults: GenerateOptions,
}

impl Server {
    /// The tokens that a request may have, or `None` if it cannot be served now.
    fn context(&self) -> Option<usize> {
        Some(self.loaded.try_read()?.as_ref()?.context)
    }
}

pub fn main(args: Args) -> Result<()> {
    args.sampling.check()?;
    let chat = args.template.options(&args.model.name)?;
    // Before the load, so that a port which is taken costs no wait.
    let listener = TcpListener::bind((args.host.trim_matches(['[', ']']), args.port)).map_err(|error| {
        anyhow!("cannot listen on {}, port {}: {error}; choose another --host or --port", args.host, args.port)
    })?;
    let address = listener.local_addr()?;
    let is_loopback = address.ip().is_loopback();
    if !is_loopback && args.api_key.is_empty() {
        tracing::warn!("anyone who can reach {address} can use this model; set --api-key");
    }

    let (commands, inbox) = mpsc::channel();
    let server = Arc::new(Server {
        name: args.alias.clone().unwrap_or_else(|| args.model.name.short_name()),
        chat,
        loaded: RwLock::new(None),
        commands,
        places: Arc::new(Semaphore::new(args.parallel.get().min(1 << 20) + usize::from(args.max_queue))),
        timeout: Duration::from_secs(args.timeout.into()),
        guard: Guard::new(&args, is_loopback),
        metrics: Metrics::new(),
    });
    let (report_end, worker_end) = oneshot::channel();
    let worker = Worker::new(server.clone(), args, inbox);
    let shared = server.clone();
    let engine_thread = thread::Builder::new().name("engine".into()).spawn(move || {
        let _ = report_end.send(worker.run(|| announce(&shared, address)));
    })?;

    let runtime =
        tokio::runtime::Builder::new_current_thread().max_blocking_threads(PROMPT_THREADS).enable_all().build()?;
    runtime.block_on(async {
        tokio::select! {
            outcome = connections::serve(listener, &server) => outcome,
            outcome = worker_end => outcome.context("the engine's thread has failed")?,
        }
    })?;
    // A load that is under way is not waited for.
    if server.context().is_some() && server.commands.send(worker::Command::Stop).is_ok() {
        let _ = engine_thread.join();
    }
    Ok(())
}

/// Prints the lines that connect a client.
fn announce(server: &Server, address: SocketAddr) -> Result<()> {
    let name = crate::terminal::escape(&server.name);
    let url = match address.ip().is_unspecified() {
        true => format!("http://localhost:{}", address.port()),
        false => format!("http://{address}"),
    };
    let key = if server.guard.has_keys() { "YOUR_KEY" } else { "none" };
    // Without a model's name, Codex assumes OpenAI's latest, which calls its tools from JavaScript.
    let provider = format!(r#"{{name="vkinfer",base_url="{url}/v1",env_key="OPENAI_API_KEY"}}"#);
    out!(
        "Serving {name} at {url}\n\n\
         # OpenAI's clients\n\
         export OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY={key}\n\
         # Anthropic's clients, and Claude Code\n\
         export ANTHROPIC_BASE_URL={url} ANTHROPIC_AUTH_TOKEN={key}\n\
         # Codex\n\
         codex -m local -c model_provider=vkinfer -c 'model_providers.vkinfer={provider}'"
    )?;
    Ok(())
}
