"""Writes the expected values in this folder, with implementations that share nothing with vkinfer.

Name the files to write, or none for all. `blocks.json` needs the `gguf` package as llama.cpp 0.9.0 has it, and
`default_model.json` needs `torch` and `transformers` too.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

FOLDER = Path(__file__).parent
FORMATS = [
    *["F32", "F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K", "Q4_1", "Q5_1", "Q2_K", "Q3_K", "Q5_K", "MXFP4"],
    *["IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"],
    *["NVFP4", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "F8_E4M3"],
]
SWEEP_BLOCKS = 2048
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "Hello, world! It's 1234567 o'clock; I'LL be   there.",
    "  two spaces\tand a tab\r\n\n\nfn main() { x += 0x1F; }  ",
    "naïve café, Привет, 你好，世界, مرحبا, 🦀👩‍👩‍👧",
    "<|im_start|>user\nhi<|im_end|>",
]


def sweep(kind: gguf.GGMLQuantizationType) -> int:
    """A checksum of so many blocks that they reach every point of a grid. formats.rs makes the same bytes."""
    state, data = 1, bytearray()
    for _ in range(SWEEP_BLOCKS * gguf.GGML_QUANT_SIZES[kind][1]):
        state = (state * 1664525 + 1013904223) % 2**32
        data.append(state >> 24)
    with np.errstate(all="ignore"):
        decoded = gguf.dequantize(np.frombuffer(data, np.uint8), kind)
    checksum = 0
    for bits in np.where(np.isfinite(decoded) & (decoded != 0), decoded, 0).view(np.uint32).tolist():
        checksum = (checksum * 31 + bits) % (2**32 - 5)
    return checksum


def blocks() -> dict[str, dict]:
    """Random bytes of each format, and the weights that they stand for."""
    random = np.random.default_rng(1)
    found = {}
    for name in FORMATS:
        kind = gguf.GGMLQuantizationType[name]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        while name not in found:
            data = random.integers(0, 256, size * max(1, 64 // weights), dtype=np.uint8)
            decoded = gguf.dequantize(data, kind)
            if np.isfinite(decoded).all():
                short = [float(f"{it:.9g}") for it in decoded]
                found[name] = {"id": kind.value, "sweep": sweep(kind), "bytes": data.tobytes().hex(), "weights": short}
    return found


def default_model() -> dict:
    """Token ids, and at each position of a chat prompt the largest logits and a few others."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    question = "Translate to Chinese: thank you"
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    with torch.no_grad():
        rows = model(torch.tensor([prompt])).logits[0]
        reply = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)[0, len(prompt) :]
    others = list(range(7, rows.shape[1], 12289))
    return {
        "made_with": f"transformers {transformers.__version__}, float32",
        "texts": [[text, tokenizer.backend_tokenizer.encode(text).ids] for text in TEXTS],
        "question": question,
        "prompt": prompt,
        "logits": [[[i, round(row[i].item(), 4)] for i in row.topk(4).indices.tolist() + others] for row in rows],
        "reply": tokenizer.decode(reply, skip_special_tokens=True),
    }


MAKERS = {"blocks.json": blocks, "default_model.json": default_model}
for file in sys.argv[1:] or MAKERS:
    contents = MAKERS[file]()
    lines = [f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in contents.items()]
    (FOLDER / file).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
