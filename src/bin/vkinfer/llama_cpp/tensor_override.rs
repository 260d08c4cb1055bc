//! llama.cpp's `--override-tensor`, as far as it says what `--n-cpu-moe` can.

use regex_automata::meta::Regex;

use crate::args::ALL_LAYERS;

/// A pattern that takes this many layers means all.
const LAYERS_TRIED: usize = 256;
const EXPERTS: [&str; 3] = ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"];
const OTHERS: [&str; 8] =
    ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "ffn_gate_inp"];
const REMEDY: &str = "vkinfer places tensors by itself, but can keep all experts of the first layers in RAM; \
                      use --cpu-moe, --n-cpu-moe N or --n-gpu-layers N";

/// How many layers, from the first, have their experts named by `PATTERN=CPU,...`.
pub fn expert_layers(overrides: &str) -> Result<usize, String> {
    let patterns = overrides.split(',').map(|entry| {
        let (pattern, _) = entry.rsplit_once('=').filter(|(_, place)| place.eq_ignore_ascii_case("CPU"))?;
        Some(pattern)
    });
    let patterns: Vec<&str> = patterns.collect::<Option<_>>().ok_or(REMEDY)?;
    let regex = Regex::new_many(&patterns).map_err(|error| format!("{error}; {REMEDY}"))?;
    let names = |layer: usize, tensor: &&str| regex.is_match(&format!("blk.{layer}.{tensor}.weight"));
    let layers = (0..LAYERS_TRIED).take_while(|&layer| EXPERTS.iter().all(|it| names(layer, it))).count();
    let names_more = (layers..LAYERS_TRIED).any(|layer| EXPERTS.iter().any(|it| names(layer, it)))
        || (0..LAYERS_TRIED).any(|layer| OTHERS.iter().any(|it| names(layer, it)))
        || ["token_embd.weight", "output.weight"].iter().any(|name| regex.is_match(name));
    match layers {
        _ if layers == 0 || names_more => Err(REMEDY.to_owned()),
        LAYERS_TRIED => Ok(ALL_LAYERS),
        _ => Ok(layers),
    }
}
