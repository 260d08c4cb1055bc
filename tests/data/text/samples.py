"""Varied texts for testing tokenizers."""

import random

PIECES = [
    *["Hello world", "the quick brown fox", "camelCaseName", "HTTPServer", "XMLHttpRequest", "snake_case", "a", "I"],
    *["it's", "IT'S", "we'll", "We'Ll", "they've", "I'M", "don't", "he'd", "you're", "'s", "''", "o'clock", "l’été"],
    *["1", "42", "123", "1234", "1234567", "3.14159", "1,000,000", "0x1F", "2024-12-25", "٣٤٥٦", "½²", "Ⅻ", "１２３４"],
    *[" ", "  ", "   ", " " * 9, "\t", "\t\t", "\n", "\n\n", "\r\n", " \n ", "\n\n\n  ", "\v\f", "\u00a0", "\u3000"],
    *["naïve café", "Ärger ÜBER Straße", "e\u0301a\u0300", "Привет, Мир", "Ελληνικά", "İstanbul", "ǅ", "ﬁn", "\u2028"],
    *["你好，世界。", "こんにちはカタカナ", "한국어", "مرحبا بالعالم", "שלום", "नमस्ते दुनिया", "สวัสดีครับ", "Tiếng Việt"],
    *["🦀", "👩‍👩‍👧", "🇩🇪", "😀😀", "❤️", "→≠∑", "€5 $6", "\ufeff", "\u200b", "\ufffd", "\ue000", "\ufde0\ufde1", "▁"],
    *["fn main() { x += 1; }", "if (a<=b && c!=d) {\n", "// note\n", "*/\n/*", "a/b/c.txt", "https://a.io/?q=1#x"],
    *[
        "<div class='x'>",
        "</div>",
        "def f(*a, **k):\n    return",
        "...",
        "!!!\n\n",
        "?",
        "--",
        "`~^|",
        "\\n",
        "\x01\x7f",
    ],
]


def varied(count: int, seed: int, more: tuple[str, ...] = ()) -> list[str]:
    """Random runs of the pieces, and of `more`."""
    chance = random.Random(seed)
    runs = (chance.choices([*PIECES, *more], k=chance.randint(1, 9)) for _ in range(count))
    return ["".join(piece + chance.choice(["", "", " "]) for piece in run) for run in runs]
