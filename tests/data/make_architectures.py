"""Writes architectures.json: for tiny models of each architecture, the logits that `transformers` gives.

The weights follow from a formula that the tests repeat, so only the settings and the shapes are kept.
So is what llama.cpp's converter makes of each: its settings, and where each tensor's numbers come from.

    PYTHONPATH=llama.cpp:llama.cpp/gguf-py python tests/data/make_architectures.py
"""

import json
import sys
import tempfile
from pathlib import Path

import convert_hf_to_gguf
import gguf
import numpy as np
import safetensors.torch
import torch
import transformers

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
}
# The converter drops or replaces these settings, so that its file is a slightly different model.
AS_CONVERTED: dict[str, dict] = {
    "mistral": {"sliding_window": None},
    "gemma3": {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6},
    "olmoe": {"rms_norm_eps": 1e-5},
}


def weights(seed: int, shape: list[int]) -> torch.Tensor:
    """Vectors from 0.5 to 1.5, and matrices that keep the size of their inputs."""
    index = torch.arange(torch.Size(shape).numel(), dtype=torch.int64) + 7919 * seed
    uniform = (index * index % 65521 * 40503 + index) % 256 / 256
    return (uniform + 0.5 if len(shape) == 1 else (uniform - 0.5) / 2).reshape(shape).float()


def origin(numbers: np.ndarray) -> dict:
    """Reads a converted tensor whose numbers were each twice its own place in the checkpoint."""
    places = numbers.astype(np.int64) // 2
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    return {"runs": [[int(run[0]), len(run)] for run in runs], "plus": int(numbers[0]) % 2}


def converted(folder: Path, shapes: dict[str, list[int]]) -> dict:
    sizes = [torch.Size(shape).numel() for shape in shapes.values()]
    places = (2 * torch.arange(sum(sizes))).float().split(sizes)
    tensors = {key: part.reshape(shape).clone() for (key, shape), part in zip(shapes.items(), places)}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    family = convert_hf_to_gguf.get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    family.set_vocab = lambda _: None
    # For Gemma, the converter cuts the embedding to the size of the vocabulary.
    vocabulary = {str(token): token for token in range(SIZES["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}, "added_tokens": []}))
    sys.argv[1:] = [str(folder), "--outfile", str(folder / "model.gguf"), "--outtype", "f32"]
    convert_hf_to_gguf.main()

    file = gguf.GGUFReader(folder / "model.gguf")
    architecture = file.fields["general.architecture"].contents()
    settings = {key: field.contents() for key, field in file.fields.items() if key.startswith(f"{architecture}.")}
    found = {}
    for tensor in file.tensors:
        numbers = tensor.data.ravel()
        contents = {"numbers": numbers.tolist()} if tensor.name.startswith("rope_") else origin(numbers)
        found[tensor.name] = {"shape": tensor.shape.tolist()} | contents
    return {"settings": {"general.architecture": architecture} | settings, "tensors": found}


def case(config: dict) -> dict:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        blank = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        blank.save_pretrained(folder)
        saved_config = json.loads((folder / "config.json").read_text())
        shapes = {key: list(it.shape) for key, it in safetensors.torch.load_file(folder / "model.safetensors").items()}
        tensors = {key: weights(seed, shape) for seed, (key, shape) in enumerate(shapes.items())}
        safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            logits = model(torch.tensor([TOKENS])).logits[0, POSITIONS]
        as_gguf = converted(folder, shapes)
    # As published models spell the settings, and as this version of the library does.
    configs = [config, saved_config]
    rounded = [round(it, 4) for it in logits.flatten().tolist()]
    return {"configs": configs, "tensors": shapes, "logits": rounded, "gguf": as_gguf}


def line(name: str) -> str:
    found = case(SIZES | CASES[name])
    if name in AS_CONVERTED:
        found["gguf"]["logits"] = case(SIZES | CASES[name] | AS_CONVERTED[name])["logits"]
    return f"{json.dumps(name)}: {json.dumps(found)}"


lines = [line(name) for name in CASES]
(Path(__file__).parent / "architectures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
