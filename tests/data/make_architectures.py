"""Writes architectures.json: for tiny models of each architecture, the logits that `transformers` gives.

The weights follow from a formula that the tests repeat, so only the settings and the shapes are kept.
So is what llama.cpp's converter makes of each: its settings, and where each tensor's numbers come from.

    PYTHONPATH=llama.cpp:llama.cpp/gguf-py python tests/data/make_architectures.py
"""

import copy
import json
import re
import sys
import tempfile
from pathlib import Path

import convert_hf_to_gguf
import gguf
import numpy as np
import safetensors.torch
import torch
import transformers
from conversion.base import ModelBase

TOKENS = [(index * index * 7 + 3) % 40 for index in range(24)]
POSITIONS = [0, 11, 23]
SIZES = {
    "vocab_size": 40,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
    "rope_theta": 100.0,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}
LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1.0 + pair / 10 for pair in range(6)],
    "long_factor": [1.0 + pair for pair in range(6)],
}
PHI = {"model_type": "phi3", "partial_rotary_factor": 0.75, "rope_scaling": LONG_ROPE}
SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 8, "beta_fast": 2}
DELTA = {
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 5,
    "layer_types": [SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 6.0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 100.0},
        SLIDING: {"rope_type": "default", "rope_theta": 30.0},
    },
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "head_dim": 16,
    "sliding_window": 5,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "intermediate_size": 32,
    "rope_scaling": YARN | {"truncate": False},
}
LATENT = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
}
NEMOTRON = {
    "model_type": "nemotron_h",
    "num_hidden_layers": 3,
    "head_dim": 16,
    "layer_norm_epsilon": 1e-3,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
}
NEMOTRON_EXPERTS = NEMOTRON | {
    "hybrid_override_pattern": "M*E",
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 1.5,
}
CASES: dict[str, dict] = {
    "llama": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 7},
    "qwen2": {
        "model_type": "qwen2",
        "sliding_window": 7,
        "use_sliding_window": False,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 2},
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 30.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3 short": PHI | {"original_max_position_embeddings": 32, "sliding_window": 9},
    "phi3 long": PHI | {"original_max_position_embeddings": 16},
    "granite": {"model_type": "granite"} | GRANITE,
    "granitemoe": {"model_type": "granitemoe", "num_local_experts": 7, "num_experts_per_tok": 3} | GRANITE,
    "mixtral": {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen3moe": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "olmoe": {"model_type": "olmoe", "num_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {
        "model_type": "lfm2",
        "num_hidden_layers": 4,
        "full_attn_idxs": [1],
        "norm_eps": 1e-3,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 32,
    },
    "glm4moe": {
        "model_type": "glm4_moe",
        "num_hidden_layers": 3,
        "head_dim": 32,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
        "use_qk_norm": True,
        "first_k_dense_replace": 1,
        "n_routed_experts": 6,
        "n_shared_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 1.5,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 0,
    },
    "gemma2": {
        "model_type": "gemma2",
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 5,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 6.0,
        "rope_theta": 10000.0,
    },
    "qwen35": DELTA | {"model_type": "qwen3_5_text"},
    "qwen35moe": DELTA | QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "qwen3next": DELTA | QWEN_EXPERTS | {"model_type": "qwen3_next"},
    "qwen4exp": DELTA
    | QWEN_EXPERTS
    | {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "hc_count": 2,
        "hc_lowrank": 16,
        "ple_layer_ids": [1],
        "eos_token_id": 26,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 20,
        "split_ngram_parts": 2,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 6,
        "indexer_compress_ratio": 3,
    },
    "gemma4": GEMMA4,
    "gemma4 experts": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4 e": GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 40,
        "attention_k_eq_v": False,
        "num_global_key_value_heads": 2,
    },
    "gpt-oss": GPT_OSS,
    "gpt-oss mxfp4": GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
    "deepseek v3": LATENT
    | {
        "model_type": "deepseek_v3",
        "q_lora_rank": 32,
        "scoring_func": "sigmoid",
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "deepseek v2": LATENT
    | {
        "model_type": "deepseek_v2",
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
        "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "minimax-m2": {
        "model_type": "minimax_m2",
        "head_dim": 32,
        "rotary_dim": 16,
        "intermediate_size": 32,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "scoring_func": "sigmoid",
    },
    "mistral3": {
        "model_type": "ministral3",
        "head_dim": 16,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4},
    "muse-glimmer": {
        "model_type": "muse_glimmer_text",
        "head_dim": 16,
        "sliding_window": 5,
        "qk_scale_factor": 1.7,
        "output_multiplier": 0.7,
        "final_logit_softcapping": 2.0,
    },
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M*-"},
    "nemotron_h_moe": NEMOTRON_EXPERTS,
    "nemotron_h_moe latent": NEMOTRON_EXPERTS | {"moe_latent_size": 32},
}
# With a prediction block, which `transformers` leaves out.
CASES |= {f"{name} mtp": CASES[name] | {"mtp_num_hidden_layers": 1} for name in ("qwen35", "qwen35moe")}
CASES["glm4moe mtp"] = CASES["glm4moe"] | {"num_nextn_predict_layers": 1}
# The converter drops or replaces these settings, so that its file is a slightly different model.
AS_CONVERTED: dict[str, dict] = {
    "mistral": {"sliding_window": None},
    "gemma3": {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6},
    "olmoe": {"rms_norm_eps": 1e-5},
}


def weights(seed: int, name: str, shape: list[int]) -> torch.Tensor:
    """Vectors from 0.5 to 1.5, and matrices that keep the size of their inputs."""
    index = torch.arange(torch.Size(shape).numel(), dtype=torch.int64) + 7919 * seed
    byte = ((index * index % 65521 * 40503 + index) % 256).reshape(shape)
    if name.endswith(("_blocks", "_scales")):
        return (byte if name.endswith("_blocks") else 122 + byte % 3).to(torch.uint8)
    uniform = (byte / 256).float()
    # These decays keep a recurrent state alive for several tokens.
    if name.endswith("A_log"):
        return 3 * uniform - 4
    return uniform + 0.5 if len(shape) == 1 else (uniform - 0.5) / 2


def origin(places: np.ndarray, numbers: np.ndarray, checkpoint: np.ndarray) -> dict:
    """Where a converted tensor's `numbers` come from, by one whose numbers were each twice their own place."""
    if not np.isfinite(places).all():
        return {"numbers": numbers.tolist()}
    plus = int(places[0]) % 2
    places = (places.astype(np.int64) // 2).clip(0, len(checkpoint) - 1)
    if not np.array_equal(checkpoint[places] + plus, numbers):
        return {"numbers": numbers.tolist()}
    runs: list[list[int]] = []
    for place in places.tolist():
        start, length, step = runs[-1] if runs else (place, 0, 0)
        if length == 1 and place > start:
            runs[-1] = [start, 2, place - start]
        elif length > 1 and place == start + length * step:
            runs[-1][1] += 1
        else:
            runs.append([place, 1, 1])
    return {"runs": runs, "plus": plus}


def convert(folder: Path, tensors: dict[str, torch.Tensor]) -> gguf.GGUFReader:
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    text = (folder / "config.json").read_text()
    family = convert_hf_to_gguf.get_model_class(json.loads(text)["architectures"][0])
    family.set_vocab = lambda _: None
    ModelBase.load_hparams = staticmethod(lambda *_, **__: json.loads(text))
    # For Gemma, the converter cuts the embedding to the size of the vocabulary.
    vocabulary = {str(token): token for token in range(SIZES["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}, "added_tokens": []}))
    target = folder / f"{len(list(folder.iterdir()))}.gguf"
    flags = ["--no-mtp"] if family.supports_mtp_export and not block_names(json.loads(text)) else []
    sys.argv[1:] = [str(folder), "--outfile", str(target), "--outtype", "f32", *flags]
    convert_hf_to_gguf.main()
    return gguf.GGUFReader(target)


def converted(folder: Path, tensors: dict[str, torch.Tensor]) -> dict:
    floats = {key: tensor for key, tensor in tensors.items() if tensor.is_floating_point()}
    checkpoint = torch.cat([tensor.flatten() for tensor in floats.values()])
    parts = (2 * torch.arange(len(checkpoint))).float().split([tensor.numel() for tensor in floats.values()])
    marked = {key: part.reshape(tensor.shape).clone() for (key, tensor), part in zip(floats.items(), parts)}
    file = convert(folder, tensors)
    places = {tensor.name: tensor.data.ravel() for tensor in convert(folder, tensors | marked).tensors}

    architecture = file.fields["general.architecture"].contents()
    settings = {key: field.contents() for key, field in file.fields.items() if key.startswith(f"{architecture}.")}
    found = {
        tensor.name: {"shape": tensor.shape.tolist()}
        | origin(places[tensor.name], tensor.data.ravel(), checkpoint.numpy())
        for tensor in file.tensors
    }
    return {"settings": {"general.architecture": architecture} | settings, "tensors": found}


def blank(config: dict, folder: Path) -> tuple[dict, dict[str, torch.Tensor]]:
    """Saves a new model. Returns its config as published models spell it, and its tensors."""
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    built = transformers.AutoConfig.for_model(**copy.deepcopy(plain))
    maker = transformers.AutoModelForCausalLM
    # Only the model that also takes images has an output matrix.
    if config["model_type"] == "muse_glimmer_text":
        vision = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        vision |= {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2, "max_position_embeddings": 4}
        sizes = {"out_hidden_size": 32, "projector_hidden_size": 8}
        built = transformers.MuseGlimmerConfig(text_config=built, vision_config=vision, **sizes)
        maker = transformers.AutoModelForImageTextToText
        config = {"model_type": "muse_glimmer", "text_config": config, "vision_config": vision} | sizes
    maker.from_config(built).save_pretrained(folder)
    tensors = {key: it.clone() for key, it in safetensors.torch.load_file(folder / "model.safetensors").items()}
    for key in [key for key in tensors if key.endswith("_proj") and "quantization_config" in config]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.zeros(experts, outputs, inputs // 32, 16)
        tensors[f"{key}_scales"] = torch.zeros(experts, outputs, inputs // 32)
    return config, tensors


def block_names(config: dict) -> list[str]:
    """Of a prediction block: its layer, its projection, and its norms of the token, the state and the result."""
    if config.get("mtp_num_hidden_layers"):
        return ["mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    if config["model_type"] == "glm4_moe" and config.get("num_nextn_predict_layers"):
        layer = f"model.layers.{config['num_hidden_layers']}"
        return [layer, *(f"{layer}.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))]
    return []


def one_layer(config: dict) -> dict:
    return config | {"num_hidden_layers": 1, "layer_types": [FULL], "first_k_dense_replace": 0}


def block_blanks(config: dict) -> dict[str, torch.Tensor]:
    layer, projection, *norms = block_names(config)
    with tempfile.TemporaryDirectory() as name:
        _, tensors = blank(one_layer(config), Path(name))
    width = config["hidden_size"]
    blanks = {layer + key.partition("layers.0")[2]: it for key, it in tensors.items() if "layers.0" in key}
    blanks[f"{projection}.weight"] = torch.zeros(width, 2 * width)
    return blanks | {f"{norm}.weight": torch.zeros(width) for norm in norms}


def predicted(config: dict, tensors: dict[str, torch.Tensor], model: transformers.PreTrainedModel) -> torch.Tensor:
    """The block's logits. It is a model of one layer, whose embeddings are made of the token and the last state."""
    layer, projection, token_norm, state_norm, last_norm = block_names(config)
    with tempfile.TemporaryDirectory() as name:
        _, own = blank(one_layer(config), Path(name))
        for key in own:
            if "layers.0" in key:
                own[key] = tensors[layer + key.partition("layers.0")[2]]
            else:
                own[key] = tensors[f"{last_norm}.weight" if key.endswith("norm.weight") else key]
        safetensors.torch.save_file(own, Path(name) / "model.safetensors", {"format": "pt"})
        block = type(model).from_pretrained(name, dtype=torch.float32, attn_implementation="eager")

    def normed(rows: torch.Tensor, name: str) -> torch.Tensor:
        norm = copy.deepcopy(model.model.norm)
        norm.weight.data = tensors[f"{name}.weight"]
        return norm(rows)

    tokens = torch.tensor([TOKENS])
    states = model.model(tokens, use_cache=False).last_hidden_state.roll(1, dims=1)
    states[:, 0] = 0
    joined = torch.cat([normed(model.model.embed_tokens(tokens), token_norm), normed(states, state_norm)], dim=-1)
    return block(inputs_embeds=joined @ tensors[f"{projection}.weight"].T, use_cache=False).logits[0, POSITIONS]


def rounded(logits: torch.Tensor) -> list[float]:
    return [round(it, 4) for it in logits.flatten().tolist()]


def case(config: dict) -> dict:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        published, blanks = blank(config, folder)
        blanks |= block_blanks(config) if block_names(config) else {}
        is_quantised = "quantization_config" in config
        saved = json.loads((folder / "config.json").read_text())
        saved |= {"quantization_config": config["quantization_config"]} if is_quantised else {}
        (folder / "config.json").write_text(json.dumps(saved))
        # The constants of a hash stay as they are.
        integers = {key: it for key, it in blanks.items() if not it.is_floating_point()}
        shapes = {key: list(it.shape) for key, it in blanks.items() if key not in integers}
        tensors = {key: weights(seed, key, shape) for seed, (key, shape) in enumerate(shapes.items())} | integers
        safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})

        options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_quantised else {}
        maker = getattr(transformers, saved["architectures"][0])
        model = maker.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options)
        with torch.no_grad():
            logits = model.float()(torch.tensor([TOKENS]), use_cache=False).logits[0, POSITIONS]
            of_block = {"predicted": rounded(predicted(config, tensors, model))} if block_names(config) else {}

        # The converter expects the settings as their makers publish them.
        for_converter = json.loads(json.dumps(saved).replace("indexed_attention", FULL))
        text_settings = for_converter.get("text_config", for_converter)
        text_settings |= {key: value for key, value in config.items() if key not in text_settings}
        if config["model_type"] == "nemotron_h" and "n_routed_experts" not in config:
            for_converter = {key: it for key, it in for_converter.items() if not re.search("expert|_group$", key)}
        (folder / "config.json").write_text(json.dumps(for_converter))
        as_gguf = None if is_quantised else converted(folder, tensors)
    return {
        # As published models spell the settings, and as this version of the library does.
        "configs": [published, saved],
        "tensors": shapes,
        "integers": {key: it.tolist() for key, it in integers.items()},
        "logits": rounded(logits),
        "gguf": as_gguf,
    } | of_block


def line(name: str) -> str:
    found = case(SIZES | CASES[name])
    if name in AS_CONVERTED:
        found["gguf"]["logits"] = case(SIZES | CASES[name] | AS_CONVERTED[name])["logits"]
    return f"{json.dumps(name)}: {json.dumps(found, separators=(',', ':'))}"


lines = [line(name) for name in CASES]
(Path(__file__).parent / "architectures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
