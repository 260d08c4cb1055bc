//! Conversations: messages and tools into a prompt, and a reply into reasoning, text and tool calls.

mod calls;
mod conversation;
mod cursor;
mod dialect;
mod message;
mod parser;
mod prompt;
mod reply_grammar;
mod schema;

pub(crate) use dialect::is_markup;
pub use message::{Message, Tool, ToolCall, ToolChoice};
pub use parser::{ReplyParser, ReplyPart};
pub(super) use prompt::OwnTemplate;
pub use prompt::{ChatOptions, ChatPrompt};
