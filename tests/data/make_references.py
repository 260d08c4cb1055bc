"""Writes the expected values in this folder, with implementations that share nothing with vkinfer.

Needs the `gguf`, `torch` and `transformers` packages.
"""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

FOLDER = Path(__file__).parent
FORMATS = ["F32", "F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "Hello, world! It's 1234567 o'clock; I'LL be   there.",
    "  two spaces\tand a tab\r\n\n\nfn main() { x += 0x1F; }  ",
    "naïve café, Привет, 你好，世界, مرحبا, 🦀👩‍👩‍👧",
    "<|im_start|>user\nhi<|im_end|>",
]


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
                found[name] = {"bytes": data.tobytes().hex(), "weights": [float(f"{it:.9g}") for it in decoded]}
    return found


def default_model() -> dict:
    """Token ids, and at each position of a chat prompt the largest logits and a few others."""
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


for file, contents in {"blocks.json": blocks(), "default_model.json": default_model()}.items():
    lines = [f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in contents.items()]
    (FOLDER / file).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
