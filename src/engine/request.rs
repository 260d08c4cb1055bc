//! What goes into an engine, and what comes out.

use crate::{ChatPrompt, Error, GenerateOptions, Logprobs, Progress, Result, StopReason, backend::check_tokens};

/// A prompt to continue. It borrows nothing, so it can be made on any thread.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The whole text so far. What the engine still has of it, from any request, is not computed again.
    pub prompt: Vec<u32>,
    /// How the reply is drawn, and what ends it.
    pub options: GenerateOptions,
    /// Gives each token its [`Logprobs`], with so many of the likeliest. All logits then cross the bus.
    pub logprobs: Option<usize>,
    /// Positions in the prompt that later requests may go on from, such as the ends of messages.
    ///
    /// They matter only for a model with sliding windows or recurrent layers, whose state is saved at the last
    /// multiple of 16 up to each. It is also saved near the prompt's end, and where two prompts part.
    pub snapshots: Vec<usize>,
    /// Makes no text, so that no tokenizer is needed, and no token or stop string ends the reply.
    pub tokens_only: bool,
    pub(crate) is_embedding: bool,
}

impl Request {
    /// A request without log-probabilities or snapshots of its own.
    pub fn new(prompt: Vec<u32>, options: GenerateOptions) -> Self {
        Self { prompt, options, logprobs: None, snapshots: Vec::new(), tokens_only: false, is_embedding: false }
    }

    /// A request for the reply to a conversation, with its grammar and with snapshots at the ends of messages.
    /// Give its text to [`ChatPrompt::parser`].
    pub fn chat(prompt: &ChatPrompt, options: &GenerateOptions) -> Self {
        Self { snapshots: prompt.snapshots.clone(), ..Self::new(prompt.tokens.clone(), options.for_chat(prompt)) }
    }

    /// A request that draws no token, and gives one [`Event::Embedding`].
    pub fn embedding(tokens: Vec<u32>) -> Self {
        Self { tokens_only: true, is_embedding: true, ..Self::new(tokens, GenerateOptions::default()) }
    }

    /// Fails if an engine with this context and vocabulary would refuse it.
    pub(crate) fn check(&self, context: usize, vocabulary: usize) -> Result<()> {
        self.options.check(&self.prompt, vocabulary)?;
        if self.prompt.len() > context {
            return Err(Error::ContextFull { needed: self.prompt.len(), context });
        }
        check_tokens(&self.prompt, vocabulary)
    }
}

/// Names a request of one engine. Later requests have greater ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(crate) u64);

/// What has happened to a request. Each ends in exactly one `Finished`.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// More of its prompt has been computed.
    #[non_exhaustive]
    Prompt {
        /// Whose.
        request: RequestId,
        /// In tokens, the reused ones included.
        progress: Progress,
        /// Tokens of the prompt that were found in the cache.
        reused_tokens: usize,
    },
    /// A token has been drawn, which may be the one that ends the text.
    #[non_exhaustive]
    Token {
        /// Whose.
        request: RequestId,
        /// Its id.
        token: u32,
        /// The text that it completes, which may be none.
        text: String,
        /// If they were asked for.
        logprobs: Option<Logprobs>,
    },
    /// The result of [`Request::embedding`].
    #[non_exhaustive]
    Embedding {
        /// Whose.
        request: RequestId,
        /// The last hidden states, pooled as the model's files say, and scaled to a length of one.
        vector: Vec<f32>,
    },
    /// It has ended, and its slot is free.
    #[non_exhaustive]
    Finished {
        /// Whose.
        request: RequestId,
        /// Why.
        reason: StopReason,
        /// The last of the text, which was held back in case it became a stop string or a whole character.
        text: String,
        /// Tokens of the prompt that were found in the cache.
        reused_tokens: usize,
        /// For [`StopReason::StopString`], which one it was.
        stop_string: Option<String>,
        /// For [`StopReason::Failed`].
        error: Option<Error>,
        /// How many passes its reply took.
        drafts: DraftStats,
    },
}

/// What drafts, and the tokens that a grammar forces, did for a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DraftStats {
    /// The passes that gave it tokens.
    pub passes: usize,
    /// Those tokens.
    pub tokens: usize,
    /// Tokens that were drafted.
    pub drafted: usize,
    /// Those of them that were right.
    pub accepted: usize,
}

impl DraftStats {
    /// One, without drafts. `None` before the first token.
    pub fn tokens_a_pass(&self) -> Option<f64> {
        (self.passes > 0).then(|| self.tokens as f64 / self.passes as f64)
    }

    /// The share of the drafted tokens that were right, if there were any.
    pub fn acceptance(&self) -> Option<f64> {
        (self.drafted > 0).then(|| self.accepted as f64 / self.drafted as f64)
    }
}

impl Event {
    /// Whose event it is.
    pub fn request(&self) -> RequestId {
        match *self {
            Self::Prompt { request, .. }
            | Self::Token { request, .. }
            | Self::Embedding { request, .. }
            | Self::Finished { request, .. } => request,
        }
    }
}

/// What an engine holds now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineStats {
    /// Requests that have a slot.
    pub running: usize,
    /// Requests that wait for a slot or for pages.
    pub waiting: usize,
    /// Positions in the pool, which is the context in whole pages.
    pub pool_tokens: usize,
    /// Of those, the ones in pages of running requests. A shared page counts once.
    pub used_tokens: usize,
    /// Of those, the ones that are kept from finished requests.
    pub cached_tokens: usize,
    /// Bytes of pages and snapshots in host memory.
    pub host_cache_bytes: usize,
}
