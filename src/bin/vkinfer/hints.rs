//! The library names its options in words. This adds the flags that set them.

use std::fmt::Display;

const FLAGS: &[(&str, &str)] = &[
    ("the number of GPU layers", "--n-gpu-layers"),
    ("the VRAM budget", "--vram-budget"),
    ("the host budget", "--host-budget"),
    ("the context size", "--ctx-size"),
    ("the batch size", "--batch-size"),
    ("the expert cache", "--expert-cache"),
    ("draft model", "--model-draft"),
    ("kind of draft", "--spec-type"),
    ("draft without a model", "--spec-type"),
    ("in parallel", "--parallel"),
    ("the tensor split", "--tensor-split"),
    ("split mode", "--split-mode"),
    ("load mode", "--load-mode"),
    ("cache type", "--cache-type"),
    ("another device", "--device"),
    ("the device list", "--device"),
    ("pre-tokenizer", "--pre-tokenizer"),
    ("plain text can be continued", "`run --raw`"),
    ("the temperature", "--temp"),
    ("top-p must", "--top-p"),
    ("min-p must", "--min-p"),
    ("the repeat penalty", "--repeat-penalty"),
    ("the presence penalty", "--presence-penalty"),
    ("the frequency penalty", "--frequency-penalty"),
    ("the logit bias", "--logit-bias"),
    ("RoPE's frequency base", "--rope-freq-base"),
    ("RoPE's scaling factor", "--rope-scale"),
    ("the self-check", "`vkinfer check`"),
    ("tuning has not", "`vkinfer tune`"),
];

/// The flags follow the message, so that the names of files in it stay as they are.
pub fn with_flags(message: &impl Display) -> String {
    let message = message.to_string();
    let mut flags = Vec::from_iter(FLAGS.iter().filter_map(|&(words, flag)| Some((message.find(words)?, flag))));
    flags.sort_unstable();
    flags.dedup_by_key(|(_, flag)| *flag);
    if flags.is_empty() {
        return message;
    }
    let gap = if message.contains('\n') { '\n' } else { ' ' };
    format!("{message}{gap}(see {})", Vec::from_iter(flags.into_iter().map(|(_, flag)| flag)).join(", "))
}
