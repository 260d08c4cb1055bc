"""Compares `vkinfer tokenize` with another tokenizer on 2,000 varied strings. Needs the `gguf` package.

    compare.py MODEL.gguf COMMAND...

COMMAND reads text on standard input and prints a JSON list of ids. $VKINFER names the program to check.
"""

import json
import os
import subprocess
import sys

import gguf
from samples import varied

COUNT = 2000
model, *reference = sys.argv[1:]
fields = gguf.GGUFReader(model).fields
spellings, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
markers = [token for token, kind in enumerate(types) if kind in (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)]
# Both programs encode the text between markers apart, so one run serves for all the strings.
separator, *others = markers
texts = varied(COUNT, seed=1, more=tuple(spellings[token] for token in others[:3] + others[-3:]))


def ids_by_text(command: list[str]) -> list[list[int]]:
    joined = spellings[separator].join(texts).encode()
    lists = [[]]
    for token in json.loads(subprocess.run(command, input=joined, capture_output=True, check=True).stdout):
        if token == separator:
            lists.append([])
        else:
            lists[-1].append(token)
    return lists


ours = ids_by_text([os.environ.get("VKINFER", "vkinfer"), "tokenize", "-m", model])
differing = [row for row in zip(texts, ours, ids_by_text(reference), strict=True) if row[1] != row[2]]
for text, found, expected in sorted(differing, key=lambda row: len(row[0]))[:3]:
    print(f"{text!r}: {found}, not {expected}")
print(f"{model}: {COUNT - len(differing)} of {COUNT} strings agree")
sys.exit(1 if differing else 0)
