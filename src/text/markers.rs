//! Which tokens mark the parts of a conversation, and which of them end a reply.
//!
//! Files often declare too little. A spelling alone proves nothing, though: `</s>` is also an HTML tag, and
//! `<EOT>` can be a word of the text that a vocabulary was trained on.

use std::collections::{BTreeSet, HashSet};

use super::vocabulary::{Kind, Token};

/// Control tokens that end a turn. A GGUF has keys for only three, and converters often fill only one.
const END_OF_TURN: &[&str] = &[
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<eos>",
    "<EOT>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "<｜end▁of▁sentence｜>",
];

/// Formats with a pair of these send several messages in a turn, and `<|end|>` closes only one message, such as
/// the reasoning. The first is gpt-oss's, and the second Solar Open's.
const ENDS_OF_SEVERAL_MESSAGES: [[&str; 2]; 2] = [["<|return|>", "<|call|>"], ["<|flush|>", "<|calls|>"]];

/// Makes control tokens of those that the files use as such and declare as something else.
///
/// `ends` are the ids that they name as end tokens.
pub(super) fn promote(tokens: &mut [Token], ends: &[u32], template: Option<&str>) {
    let ends = BTreeSet::from_iter(ends.iter().copied());
    let in_template = tags(template.unwrap_or_default());
    for (token, id) in tokens.iter_mut().zip(0..) {
        let spelling = token.spelling.as_str();
        let is_used = || ends.contains(&id) || in_template.contains(spelling);
        let is_control = match token.kind {
            Kind::Ordinary => is_spelt_like_control(spelling) && is_used(),
            // Templates put some markers together, such as `<|user|>` from the role, so these need no proof.
            Kind::Added => has_two_bars(spelling) || is_spelt_like_control(spelling) && is_used(),
            Kind::Control | Kind::Unused => false,
        };
        if is_control {
            token.kind = Kind::Control;
        }
    }
}

/// The tokens that end a reply: those that the files declare, and the control tokens that usually do.
pub(super) fn ends(tokens: &[Token], declared: &[u32]) -> BTreeSet<u32> {
    let controls = tokens.iter().zip(0..).filter(|(token, _)| token.kind == Kind::Control);
    let usual = Vec::from_iter(controls.filter(|(token, _)| END_OF_TURN.contains(&token.spelling.as_str())));
    let find = |spelling: &str| usual.iter().find(|(token, _)| token.spelling == spelling).map(|&(_, id)| id);
    let mut ends = BTreeSet::from_iter(declared.iter().copied().chain(usual.iter().map(|&(_, id)| id)));
    if ENDS_OF_SEVERAL_MESSAGES.iter().any(|pair| pair.iter().all(|spelling| find(spelling).is_some()))
        && let Some(end_of_message) = find("<|end|>")
    {
        ends.remove(&end_of_message);
    }
    ends
}

/// All that `text` has in angle brackets, with them.
fn tags(text: &str) -> HashSet<&str> {
    text.split_inclusive('>').filter_map(|piece| Some(&piece[piece.rfind('<')?..])).collect()
}

/// Like `<|im_start|>`, or DeepSeek's `<｜User｜>`.
fn has_two_bars(spelling: &str) -> bool {
    [("<|", "|>"), ("<｜", "｜>")].iter().any(|(open, close)| spelling.starts_with(open) && spelling.ends_with(close))
}

/// Tags such as `<think>` and `<tool_call>` are not: their models read and write them as text.
fn is_spelt_like_control(spelling: &str) -> bool {
    let Some(inside) = spelling.strip_prefix('<').and_then(|rest| rest.strip_suffix('>')) else {
        return END_OF_TURN.contains(&spelling);
    };
    // Gemma 4 has a bar on one side only. `<|>` is an operator in some languages.
    let has_bar = inside.len() > 1 && (inside.starts_with(['|', '｜']) || inside.ends_with(['|', '｜']));
    has_bar || ["</s>", "<start_of_turn>"].contains(&spelling) || END_OF_TURN.contains(&spelling)
}
