"""Writes the first inputs of both fuzz targets into corpus/. Needs the `gguf` package."""

from pathlib import Path

import gguf
import numpy as np

FOLDER = Path(__file__).parent
TEMPLATES = sorted((FOLDER.parent / "tests/data/text/templates").glob("*.jinja"))
TOKENS = {"<unk>": 2, "<s>": 3, "</s>": 3, "<think>": 4, "<0x0A>": 6} | dict.fromkeys(
    [*"ab<s>Ġ▁1", "ab", "▁a", "Ġa"], 1
)
MERGES = ["a b", "Ġ a"]
KINDS = [("llama", ""), ("gpt2", "llama-bpe"), ("gpt2", "gpt-4o"), ("gpt2", "smollm"), ("gpt2", "default")]


def write_model(path: Path, architecture: str, kind: str, pre: str) -> None:
    """One layer of width 4, so that a whole model is a few kilobytes."""
    writer = gguf.GGUFWriter(path, architecture)
    sizes = {"block_count": 1, "embedding_length": 4, "feed_forward_length": 4, "attention.head_count": 1}
    for key, size in sizes.items():
        writer.add_uint32(f"{architecture}.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model(kind)
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(list(TOKENS))
    writer.add_token_types(list(TOKENS.values()))
    writer.add_token_merges(MERGES)
    writer.add_add_bos_token(True)
    writer.add_array("nested", [[1.5], [2.5]])
    writer.add_tensor("token_embd.weight", np.ones((len(TOKENS), 4), np.float16))
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(4, np.float32))
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
        writer.add_tensor(f"blk.0.{name}.weight", np.ones((4, 4), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


for target in ["gguf", "tokenizer"]:
    (FOLDER / "corpus" / target).mkdir(parents=True, exist_ok=True)
for architecture in ["llama", "qwen2", "qwen3", "gemma3", "phi3", "granite", "olmoe"]:
    for kind, pre in KINDS[:2]:
        write_model(FOLDER / f"corpus/gguf/{architecture}-{kind}", architecture, kind, pre)
for number, template in enumerate(TEMPLATES):
    tokens = "\n".join(f"{kind}{len(spelling)}{spelling}" for spelling, kind in TOKENS.items())
    sections = [*KINDS[number % len(KINDS)], tokens, "\n".join(MERGES), template.read_text(encoding="utf-8")]
    text = "\f".join([*sections, "ab a<s>  It's 1111\n<think>é<"])
    (FOLDER / "corpus/tokenizer" / template.stem).write_text(text, encoding="utf-8")
