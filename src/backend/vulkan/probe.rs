//! Which small cases stand for the kernels of a program.

use std::collections::BTreeMap;

use super::{
    kernel::{Constant, Dispatch, OUTPUT_SLOTS},
    variants::{MAX_VECTOR_TOKENS, Problem, Variant},
};
use crate::backend::check::{Extra, Subject};

/// One family of kernels at one kind of work.
#[derive(Clone, Copy)]
pub(super) struct Probe {
    pub subject: Subject,
    pub tokens: usize,
    /// The program's own problem, so that the probe gets the variant that the program does.
    pub problem: Option<Problem>,
}

/// The probes for a program, by names that tell a user what went wrong.
pub(super) fn probes<'a>(
    tokens: usize,
    choices: &[(Problem, Variant)],
    dispatches: impl Iterator<Item = &'a Dispatch>,
) -> BTreeMap<String, Probe> {
    let mut probes = BTreeMap::new();
    for &(problem, variant) in choices {
        let (subject, tokens) = match problem {
            Problem::Product { dtype, tokens, .. } => (Subject::Product(dtype), tokens),
            Problem::Attention { heads, latent, cache_type, tokens } => {
                (Subject::Attention { heads, latent, cache_type }, tokens)
            }
            Problem::Recurrence { shape, is_mamba, tokens } => (Subject::Recurrence { shape, is_mamba }, tokens),
        };
        let name = format!("{subject} {} in the kernel {}", batch(tokens), variant.shader());
        probes.entry(name).or_insert(Probe { subject, tokens, problem: Some(problem) });
    }
    for subject in dispatches.filter_map(subject_of) {
        let name = match subject {
            Subject::Layer(_) | Subject::Experts => format!("{subject} {}", batch(tokens)),
            _ => subject.to_string(),
        };
        probes.entry(name).or_insert(Probe { subject, tokens, problem: None });
    }
    probes
}

fn batch(tokens: usize) -> &'static str {
    match tokens {
        1 => "for one token",
        ..=MAX_VECTOR_TOKENS => "for a few tokens",
        _ => "for a prompt",
    }
}

/// What a dispatch does beyond what the probes of products and of attention cover.
fn subject_of(Dispatch { kernel, outputs, .. }: &Dispatch) -> Option<Subject> {
    let has = |constant| kernel.constants.contains_key(&constant);
    let is_set = |constant| kernel.constants.get(&constant).is_some_and(|&number| number > 0);
    Some(match kernel.shader {
        "attention" if outputs.len() == OUTPUT_SLOTS as usize => Subject::Node("normed values"),
        "attention" | "attention_cooperative" if is_set(Constant::Extras) => Subject::Node("scores"),
        "select_blocks" => Subject::Node("sparse attention"),
        "join" => Subject::Node("latent heads"),
        "reroute" => Subject::Node("reroute"),
        "reduce" => Subject::Node("streams"),
        "route" | "route_sigmoid" if kernel.constants[&Constant::Groups] > 1 => Subject::Node("grouped"),
        "embed" => Subject::Embedding(kernel.format?),
        "angles" => Subject::Layer(Extra::None),
        "finish_heads" => Subject::Layer(match kernel.constants[&Constant::Operation] {
            1 => Extra::Biases,
            3 => Extra::RowNorms,
            _ => Extra::HeadNorms,
        }),
        "attention" | "attention_cooperative" if has(Constant::Page) => Subject::Pages,
        "attention" if has(Constant::Rotated) => Subject::Layer(Extra::HeadNorms),
        "rms_norm" => Subject::Node("norm F32"),
        "rope" => Subject::Node("rope"),
        "convolve" => Subject::Node("convolution of 3"),
        "route_sigmoid" => Subject::Node("sigmoid route to 8"),
        "pointwise" => Subject::Node("sum"),
        "route" => Subject::Node("route to 8"),
        "top_1" => Subject::Node("top 1 "),
        "top_k" => Subject::Node("top 40"),
        _ if has(Constant::Routing) => Subject::Experts,
        _ => return None,
    })
}
