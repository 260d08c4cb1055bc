"""Prints how fast each weight format decodes, on the default devices and on the CPU.

The model is one random layer of a 7B model's shape, with every matrix in the format. Needs the `gguf` package as
llama.cpp 0.9.0 has it.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

WIDTH, HIDDEN, KEYS = 4096, 11008, 1024
MATRICES = {
    "token_embd": (256, WIDTH),
    "blk.0.attn_q": (WIDTH, WIDTH),
    "blk.0.attn_k": (KEYS, WIDTH),
    "blk.0.attn_v": (KEYS, WIDTH),
    "blk.0.attn_output": (WIDTH, WIDTH),
    "blk.0.ffn_gate": (HIDDEN, WIDTH),
    "blk.0.ffn_up": (HIDDEN, WIDTH),
    "blk.0.ffn_down": (WIDTH, HIDDEN),
}
WEIGHTS = sum(rows * columns for rows, columns in MATRICES.values())


def row_of(kind: gguf.GGMLQuantizationType, columns: int) -> np.ndarray:
    """Random blocks whose weights are small, and not so small that the processor slows down."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(1).integers(0, 256, (4096, size), dtype=np.uint8)
    if kind.name == "NVFP4":
        # Its four scales would hardly ever be small together.
        blocks[:, :4] %= 8
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).reshape(len(blocks), -1).max(axis=1)
    return np.resize(blocks[(peaks > 1e-3) & (peaks < 0.1)], (columns // weights, size)).ravel()


def write(path: Path, kind: gguf.GGMLQuantizationType) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(WIDTH // 128)
    writer.add_head_count_kv(KEYS // 128)
    writer.add_layer_norm_rms_eps(1e-5)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.full(WIDTH, 0.1, np.float32))
    for name, (rows, columns) in MATRICES.items():
        writer.add_tensor(f"{name}.weight", np.tile(row_of(kind, columns), (rows, 1)), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rate(program: str, path: Path, backend: str) -> float:
    """Billions of weights a second."""
    command = [program, "bench", "-m", str(path), "--backend", backend, "-c256", "-p0", "-n4", "-r1", "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["decode_tps"] * WEIGHTS / 1e9


program = sys.argv[1]
for name in json.loads((Path(__file__).parent.parent / "tests/data/blocks.json").read_text()):
    kind = gguf.GGMLQuantizationType[name]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write(path, kind)
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        rates = " | ".join(f"{rate(program, path, backend):.1f}" for backend in ("vulkan", "cpu"))
        print(f"| {name} | {8 * size / weights:.2f} | {rates} |", flush=True)
