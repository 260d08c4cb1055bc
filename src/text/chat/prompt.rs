//! Renders a conversation with a template, and prepares for the reply.

use std::sync::OnceLock;

use serde_json::{Map, Value as Json, json};

use super::{
    Message, ReplyParser, Tool, ToolChoice,
    conversation::{self, Abilities},
    cursor::is_name_letter,
    dialect::{Dialect, THOUGHTS},
    parser::Place,
    reply_grammar::{self, Thought},
};
use crate::{
    ChatTemplate, Constraint, Error, Grammar, Result, Tokenizer,
    error::require,
    text::template::{MAX_VALUE_BYTES, is_over_limit},
    units::{MIB, Size},
};

/// What a conversation has beside its messages.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChatOptions {
    /// What the model may call. If its template knows no tools, they are described in the system message.
    pub tools: Vec<Tool>,
    /// Whether it must.
    pub tool_choice: ToolChoice,
    /// Turns reasoning on or off, in a model that has both ways. By default the template decides.
    pub thinking: Option<bool>,
    /// More variables for the template, such as `reasoning_effort`.
    pub variables: Map<String, Json>,
    /// Replaces the model's own.
    pub template: Option<ChatTemplate>,
    /// The start of the answer, which the model continues. It is not part of the generated text.
    pub prefill: String,
    /// The form of the answer. Reasoning before it stays free.
    pub constraint: Option<Constraint>,
}

/// A conversation that is ready to be continued. Made by [`Tokenizer::prepare_chat`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatPrompt {
    /// Up to where the reply begins.
    pub tokens: Vec<u32>,
    /// Where later prompts are likely to part from this one.
    pub(crate) snapshots: Vec<usize>,
    pub(crate) grammar: Option<Grammar>,
    pub(crate) has_channels: bool,
    parser: ReplyParser,
}

impl ChatPrompt {
    /// A parser for the text of a reply that is generated with
    /// [`GenerateOptions::for_chat`](crate::GenerateOptions::for_chat).
    pub fn parser(&self) -> ReplyParser {
        self.parser.clone()
    }
}

/// The template in a model's files. It is compiled on first use, so a faulty one spoils only chats.
pub(in crate::text) struct OwnTemplate {
    source: Option<String>,
    compiled: OnceLock<Result<ChatTemplate, String>>,
    bos_token: String,
    eos_token: String,
}

impl OwnTemplate {
    pub fn new(source: Option<String>, bos_token: String, eos_token: String) -> Self {
        Self { source, compiled: OnceLock::new(), bos_token, eos_token }
    }
}

/// A template, with the variables that stay the same for one conversation.
struct Renderer<'a> {
    tokenizer: &'a Tokenizer,
    template: &'a ChatTemplate,
    dialect: Dialect,
    variables: Map<String, Json>,
}

impl<'a> Renderer<'a> {
    fn new(tokenizer: &'a Tokenizer, options: &'a ChatOptions) -> Result<Self> {
        let template = options.template.as_ref().map_or_else(|| tokenizer.own_template(), Ok)?;
        let mut variables = Map::from_iter([("documents".to_owned(), Json::Null)]);
        if let Some(thinking) = options.thinking {
            // DeepSeek's templates have the second name.
            variables.extend(["enable_thinking", "thinking"].map(|name| (name.to_owned(), thinking.into())));
        }
        variables.extend(options.variables.iter().map(|(name, it)| (name.clone(), tokenizer.shield.hide_json(it))));
        variables.insert("bos_token".into(), json!(tokenizer.template.bos_token));
        variables.insert("eos_token".into(), json!(tokenizer.template.eos_token));
        Ok(Self { tokenizer, template, dialect: Dialect::of_template(template.source()), variables })
    }

    fn render_values(&self, messages: Vec<Json>, tools: &[Tool], for_reply: bool) -> Result<String, minijinja::Error> {
        let list = tools.iter().map(|tool| json!({"type": "function", "function": tool}));
        let mut variables = self.variables.clone();
        variables.insert("messages".into(), messages.into());
        variables.insert("tools".into(), if tools.is_empty() { Json::Null } else { list.collect() });
        variables.insert("add_generation_prompt".into(), for_reply.into());
        self.template.render(&variables)
    }

    /// The messages and tools are shielded.
    fn render(&self, messages: &[Message], tools: &[Tool], for_reply: bool) -> Result<String> {
        let values = conversation::template_values(messages, &self.dialect);
        self.render_values(values, tools, for_reply).map_err(|error| match content_bytes(messages) {
            // A template's limits are far off, unless the messages themselves are huge.
            bytes if bytes > MIB && is_over_limit(&error) => too_long(bytes),
            _ => self.tokenizer.no_chat(&format!("the chat template failed: {error}")),
        })
    }

    /// Whether the reply may reason, or is reasoning already, at the end of `text`.
    fn thought(&self, text: &str, thinking: Option<bool>) -> Option<Thought> {
        let markers = THOUGHTS.into_iter().find(|[open, _]| self.template.source().contains(open));
        let [open, close] = markers.filter(|_| self.dialect.channels.is_none())?;
        let is_open = text.trim_end().ends_with(open);
        let is_over = text.trim_end().ends_with(close) || thinking == Some(false);
        (is_open || !is_over).then_some(Thought { open, close, is_open })
    }
}

impl Tokenizer {
    /// A conversation in the model's chat template, up to where the assistant's next reply begins.
    /// Nothing in a message becomes a control token.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let options = ChatOptions::default();
        let text = Renderer::new(self, &options)?.render(&self.shielded(messages)?, &[], true)?;
        self.encode_shielded(&text).map(|tokens| self.begun(tokens))
    }

    /// Like [`encode_chat`](Self::encode_chat), with tools and the other options, and with what it takes to read
    /// the reply.
    ///
    /// The conversation is first put into a shape that templates accept: the system messages at its start are
    /// joined, later ones become the user's, and the user's neighbouring messages are joined. If the template
    /// refuses a system message, that begins the user's first.
    pub fn prepare_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<ChatPrompt> {
        check(options)?;
        let renderer = Renderer::new(self, options)?;
        let dialect = renderer.dialect;
        let tools = Vec::from_iter(options.tools.iter().map(|tool| conversation::shielded_tool(tool, &self.shield)));
        let has_tools = !tools.is_empty() || messages.iter().any(|it| it.role == "tool" || !it.tool_calls.is_empty());
        let try_render = |messages, tools: &[Tool]| renderer.render_values(messages, tools, true).unwrap_or_default();
        let abilities = if has_tools { Abilities::probe(&dialect, try_render) } else { Abilities::ALL };
        let mut messages = conversation::adapted(self.shielded(messages)?, &tools, &dialect, abilities);
        let mut rendered = renderer.render(&messages, &tools, true);
        for simplify in [conversation::with_results_and_turns_joined, conversation::without_system_role] {
            // If nothing helps, the first refusal says most.
            rendered = rendered.or_else(|refusal| {
                messages = simplify(std::mem::take(&mut messages));
                renderer.render(&messages, &tools, true).map_err(|_| refusal)
            });
        }
        let mut text = rendered?;
        let without_reply = renderer.render(&messages, &tools, false).unwrap_or_default();
        let end_of_messages = common_prefix(&text, &without_reply);

        let mut thought = renderer.thought(&text, options.thinking);
        let has_prefill = !options.prefill.is_empty();
        // Some templates open the reasoning whatever they are told.
        if let Some(Thought { close, is_open: true, .. }) = thought
            && (has_prefill || options.thinking == Some(false))
        {
            text.extend([close, "\n\n"]);
            thought = None;
        }
        let place = match thought {
            _ if has_prefill => Place::Text(dialect.channels.map(|channels| channels.end)),
            Some(Thought { close, is_open: true, .. }) => Place::Reasoning(close),
            _ => Place::Start,
        };
        if has_prefill {
            text += dialect.channels.map_or("", |channels| channels.answer_header);
            text += &self.shield.hide(&options.prefill);
        }

        let tokens = self.begun(self.encode_shielded(&text)?);
        // The next turn has this reply without its reasoning, and other conversations share the first message.
        let last_snapshot = tokens.len().saturating_sub(self.encode_shielded(&text[end_of_messages..])?.len());
        let first_snapshot = tokens.iter().skip(1).position(|&token| self.ends_text(token));
        let grammar = reply_grammar::compile(self, &dialect, thought, options)?;
        let callable = if options.tool_choice == ToolChoice::None { &[][..] } else { &options.tools };
        Ok(ChatPrompt {
            tokens,
            snapshots: first_snapshot.into_iter().chain([last_snapshot]).collect(),
            parser: ReplyParser::new(dialect, callable, place, grammar.is_some()),
            has_channels: dialect.channels.is_some(),
            grammar,
        })
    }

    fn own_template(&self) -> Result<&ChatTemplate> {
        let source = self.template.source.as_ref().ok_or_else(|| self.no_chat("this model has no chat template"))?;
        let compile = || ChatTemplate::compile(source).map_err(|error| format!("the chat template failed: {error}"));
        self.template.compiled.get_or_init(compile).as_ref().map_err(|problem| self.no_chat(problem))
    }

    fn no_chat(&self, problem: &str) -> Error {
        Error::unsupported(&self.file, format!("{problem}; plain text can be continued without one"))
    }

    fn shielded(&self, messages: &[Message]) -> Result<Vec<Message>> {
        match content_bytes(messages) {
            bytes if bytes > MAX_VALUE_BYTES => Err(too_long(bytes)),
            _ => Ok(messages.iter().map(|message| conversation::shielded_message(message, &self.shield)).collect()),
        }
    }
}

fn check(options: &ChatOptions) -> Result<()> {
    for Tool { name, parameters, .. } in &options.tools {
        let is_plain = !name.is_empty() && name.chars().all(is_name_letter);
        require!(is_plain, "the tool's name {name:?} must be of letters, digits and _-.:/");
        require!(parameters.is_object(), "the parameters of the tool {name} must be a JSON schema, which is an object");
    }
    let is_forced = match &options.tool_choice {
        ToolChoice::Auto | ToolChoice::None => false,
        ToolChoice::Required => {
            require!(!options.tools.is_empty(), "a tool call is required, but there are no tools; give some");
            true
        }
        ToolChoice::Named(name) => {
            require!(options.tools.iter().any(|tool| tool.name == *name), "the chosen tool {name:?} is not a tool");
            true
        }
    };
    let has_grammar = is_forced || options.constraint.is_some();
    require!(
        options.prefill.is_empty() || !has_grammar,
        "a reply cannot have both a prefill and a schema, a grammar or a required tool; leave one out"
    );
    Ok(())
}

fn content_bytes(messages: &[Message]) -> usize {
    messages.iter().map(|message| message.content.len() + message.reasoning.len()).sum()
}

fn too_long(bytes: usize) -> Error {
    let size = Size(bytes);
    Error::invalid_input(format!("the prompt is too long: {size} is more than the chat template can take; shorten it"))
}

/// In bytes.
fn common_prefix(a: &str, b: &str) -> usize {
    a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|(letter, _)| letter.len_utf8()).sum()
}
