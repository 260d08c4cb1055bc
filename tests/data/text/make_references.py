"""Writes references.json: tiny vocabularies, and what other programs make of texts with them.

Needs llama.cpp 0.9.0's `llama-tokenize` on the path, and the `gguf`, `sentencepiece` and `transformers` packages.
"""

import io
import json
import re
import subprocess
import tempfile
from pathlib import Path

import gguf
import sentencepiece
import tokenizers
from samples import PIECES, varied
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from transformers.utils.chat_template_utils import render_jinja_template

FOLDER = Path(__file__).parent
CONTROLS, ADDED = ["<unk>", "<s>", "</s>", "<|end|>", "<|endoftext|>"], ["<think>"]
MARKERS = CONTROLS + ADDED
TEXTS = ["", "a", " jumps", "<s>a</s> b<|end|>\n c<think>  d", "".join(PIECES), *varied(8, seed=2)]
# Backticks, marks after symbols and capitals, and runs of line ends with and without a token.
TEXTS += [" `~^| a `~^|--`~^|", "?e\u0301 a\u0300HTTP ❤️❤️ a你好 it's", "a\n\n\n\n\nb" + "\n" * 11]
PRE_TOKENIZERS = ["llama-bpe", "dbrx", "qwen2", "gpt-2", "olmo", "smollm", "refact", "tekken", "gpt-4o", "default"]
PRE_TOKENIZERS += ["deepseek-coder", "deepseek-llm", "deepseek-v3", "kimi-k2", "qwen35", "falcon", "glm4", "pixtral"]
PRE_TOKENIZERS += ["tekken-num3"]
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# What DeepSeek V3 and gpt-oss cut by in a folder, where all letters have a case.
DEEPSEEK_SPLITS = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
CASED_SPLIT = "|".join(CASED_WORD % letters for letters in (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*"))
CASED_SPLIT += r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
FOLDERS = {
    **dict.fromkeys(["qwen2", "granite", "olmoe", "deepseek-v3", "gpt-oss"], "byte_pairs"),
    **dict.fromkeys(["gemma3", "phi3", "mixtral"], "sentence_piece"),
    "gemma4": "character_pairs",
}
CHATS = [
    [("user", " Hi, <b>you</b> & 'é'! \n")],
    [("system", "Be brief."), ("user", "One"), ("assistant", "<think>\nHm.\n</think>\n\nTwo"), ("user", "Three\n")],
]


def types(tokens: list[str]) -> list[int]:
    return [3 if it in CONTROLS else 4 if it in ADDED else 6 if it.startswith("<0x") else 1 for it in tokens]


def byte_pairs() -> dict:
    """Trained on unsplit text, so that tokens span words and a wrong cut changes the ids."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator(varied(500, seed=3), trainer)
    model = json.loads(trained.to_str())["model"]
    # No merges lead to the last one.
    tokens = [*MARKERS, *sorted(model["vocab"], key=model["vocab"].get), "Ġjumps"]
    merges = [" ".join(pair) for pair in model["merges"]]
    return {"model": "gpt2", "tokens": tokens, "token_type": types(tokens), "merges": merges}


def character_pairs() -> dict:
    """Gemma 4's kind. Some characters have no token, and fall back to bytes."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    trained.pre_tokenizer = pre_tokenizers.Split(Regex("\n+"), "isolated")
    # Hebrew, Arabic, the scripts of India and most emoji are left out.
    texts = [re.sub("[\u0590-\u0dff\U00010000-\U0010ffff]", "", text) for text in varied(500, seed=3)]
    trained.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=450, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    # No merges lead to the last one.
    tokens = [*MARKERS, *single_bytes, *sorted(model["vocab"], key=model["vocab"].get), "\n" * 11]
    merges = [" ".join(pair) for pair in model["merges"]]
    return {"model": "gemma4", "tokens": tokens, "token_type": types(tokens), "merges": merges}


def sentence_piece() -> dict:
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(varied(500, seed=3)),
        model_writer=file,
        model_type="bpe",
        vocab_size=700,
        character_coverage=0.98,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        control_symbols=CONTROLS[3:],
        user_defined_symbols=ADDED,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    tokens, scores = zip(*((model.id_to_piece(it), model.get_score(it)) for it in range(len(model))), strict=True)
    # Rounded into ties, which real vocabularies have too.
    return {"model": "llama", "tokens": tokens, "token_type": types(tokens), "scores": [it // 2 for it in scores]}


def llama_cpp_ids(vocabulary: dict, settings: dict) -> list[list[int]]:
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        writer = gguf.GGUFWriter(file.name, "llama")
        for key, value in ({f"tokenizer.ggml.{key}": it for key, it in vocabulary.items()} | settings).items():
            add = {str: writer.add_string, bool: writer.add_bool}.get(type(value), writer.add_array)
            add(key, list(value) if isinstance(value, tuple) else value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        command = ["llama-tokenize", "-m", file.name, "--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
        runs = (subprocess.run(command, input=text.encode(), capture_output=True, check=True) for text in TEXTS)
        return [json.loads(run.stdout) for run in runs]


def library_model(vocabulary: dict) -> models.BPE:
    ids = {token: number for number, token in enumerate(vocabulary["tokens"])}
    if "merges" in vocabulary:
        merges = [tuple(pair.split(" ")) for pair in vocabulary["merges"]]
        return models.BPE(ids, merges, byte_fallback=vocabulary["model"] == "gemma4")
    cuts = ((token[:at], token[at:]) for token in ids for at in range(1, len(token)))
    merges = [pair for pair in cuts if all(half in ids for half in pair)]
    return models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)


def folder(family: str, vocabularies: dict) -> dict:
    """A tokenizer.json with the steps that the family's own has."""
    name = FOLDERS[family]
    it = tokenizers.Tokenizer(library_model(vocabularies[name]))
    spaces, bytes_alone = normalizers.Replace(" ", "▁"), pre_tokenizers.ByteLevel(False, use_regex=False)
    normalizer, steps = {
        "qwen2": (normalizers.NFC(), [pre_tokenizers.Split(Regex(SPLIT), "isolated"), bytes_alone]),
        "granite": (None, [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]),
        "olmoe": (normalizers.NFC(), [pre_tokenizers.ByteLevel(False)]),
        "deepseek-v3": (None, [*(pre_tokenizers.Split(Regex(it), "isolated") for it in DEEPSEEK_SPLITS), bytes_alone]),
        "gpt-oss": (None, [pre_tokenizers.Split(Regex(CASED_SPLIT), "isolated"), bytes_alone]),
        **dict.fromkeys(["gemma3", "gemma4"], (spaces, [pre_tokenizers.Split(" ", "merged_with_previous")])),
        "phi3": (normalizers.Sequence([normalizers.Prepend("▁"), spaces]), []),
        "mixtral": (None, [pre_tokenizers.Metaspace(prepend_scheme="first", split=False)]),
    }[family]
    it.normalizer, it.pre_tokenizer = normalizer, pre_tokenizers.Sequence(steps)
    it.add_special_tokens([AddedToken(token, rstrip=family == "phi3", normalized=False) for token in CONTROLS])
    it.add_tokens([AddedToken(token, normalized=False) for token in ADDED] + (["   "] if family == "olmoe" else []))
    if name == "byte_pairs":
        it.decoder = decoders.ByteLevel()
    else:
        strip = [] if family.startswith("gemma") else [decoders.Strip(" ", 1)]
        it.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip])
        it.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    ids = [it.encode(text).ids for text in TEXTS]
    steps = json.loads(it.to_str())
    model = steps.pop("model")
    del model["vocab"]
    vocabularies[name]["library_model"] = model | {"merges": [" ".join(pair) for pair in model["merges"]]}
    # Only texts that do not come back as they were.
    decoded = [None if it.decode(row) == text else it.decode(row) for row, text in zip(ids, TEXTS, strict=True)]
    return {"vocabulary": name, "steps": steps, "ids": ids, "decoded": decoded}


def rendered(template: Path) -> list[str]:
    chats = [[{"role": role, "content": content} for role, content in chat] for chat in CHATS]
    variables = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
    return render_jinja_template(chats, chat_template=template.read_text(encoding="utf-8"), **variables)[0]


def main() -> None:
    vocabularies = {make.__name__: make() for make in (byte_pairs, character_pairs, sentence_piece)}
    cases = {name: ("byte_pairs", {"tokenizer.ggml.pre": name}) for name in PRE_TOKENIZERS} | {
        "no name": ("byte_pairs", {}),
        "llama": ("sentence_piece", {}),
        "gemma3": ("sentence_piece", {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.pre": "default"}),
        "gemma4": ("character_pairs", {}),
        "phi3": ("sentence_piece", {"general.name": "Phi3"}),
    }
    sections = {
        "gguf": {
            case: {"vocabulary": name, "settings": settings, "ids": llama_cpp_ids(vocabularies[name], settings)}
            for case, (name, settings) in cases.items()
        },
        "folders": {it: folder(it, vocabularies) for it in FOLDERS},
        "templates": {path.name: rendered(path) for path in sorted(FOLDER.glob("templates/*.jinja"))},
        "vocabularies": vocabularies,
        "inputs": {"texts": TEXTS, "chats": CHATS},
    }
    blocks = []
    for section, entries in sections.items():
        lines = (json.dumps({key: it}, ensure_ascii=False, separators=(",", ":"))[1:-1] for key, it in entries.items())
        blocks.append(f'"{section}": {{\n' + ",\n".join(lines) + "\n}")
    (FOLDER / "references.json").write_text("{\n" + ",\n".join(blocks) + "\n}\n", encoding="utf-8")


main()
