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
    """One layer of width 8, so that a whole model is a few kilobytes."""
    writer = gguf.GGUFWriter(path, architecture)
    sizes = {"block_count": 1, "embedding_length": 8, "feed_forward_length": 8, "attention.head_count": 1}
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
    writer.add_tensor("token_embd.weight", np.ones((len(TOKENS), 8), np.float16))
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(8, np.float32))
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
        writer.add_tensor(f"blk.0.{name}.weight", np.ones((8, 8), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


for target in ["gguf", "tokenizer"]:
    (FOLDER / "corpus" / target).mkdir(parents=True, exist_ok=True)
for architecture in ["llama", "qwen2", "qwen3", "gemma3", "phi3", "granite", "olmoe"]:
    for kind, pre in KINDS[:2]:
        write_model(FOLDER / f"corpus/gguf/{architecture}-{kind}", architecture, kind, pre)
tokens = "\n".join(f"{kind}{len(spelling)}{spelling}" for spelling, kind in TOKENS.items())
templates = [path.read_text(encoding="utf-8") for path in TEMPLATES]
# Without a template, the mutations fall on the vocabulary.
for number, (kind, template) in enumerate([(it, "") for it in KINDS] + [(KINDS[0], it) for it in templates]):
    text = "\f".join([*kind, tokens, "\n".join(MERGES), template, "ab a<s>  It's 1111\n<think>é<"])
    (FOLDER / f"corpus/tokenizer/seed-{number}").write_text(text, encoding="utf-8")
