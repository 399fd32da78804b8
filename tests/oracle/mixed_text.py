"""Seeded text that is hard on tokenizers: German, code, CJK, emoji and odd white space."""

import random
import sysconfig
import unicodedata
from pathlib import Path

WORDS = [
    "Die",
    "Gletscherzunge",
    "schmilzt",
    "früher",
    "Größenordnung",
    "Straße",
    "ÄÖÜ",
    "Fußgängerübergänge",
    "„Firn“",
    "it's",
    "I'LL",
    "we'Re",
    "don't",
    "'S",
    "'ſ",
    "naïve",
    "3.14159",
    "1,000,000",
    "٣٤٥",
    "²½Ⅷ",
    "0x1F",
    "氷河は雪から生まれる",
    "冰川正在融化。",
    "빙하가",
    "녹는다",
    "ガラス",
    "ｆｕｌｌ",
    "ﬁ",
    "ก้อนน้ำแข็ง",
    "हिमनद",
    "نهر",
    "Ледник",
    "🏔️",
    "👩\u200d👩\u200d👧",
    "🇩🇪",
    "👍🏽",
    "❄",
    "<s>",
    "</s>",
    "<|endoftext|>",
    "<|im_end|>",
    "<think>",
    "<mask>",
    "<|im_",
    "▁",
    "▁▁x",
    "<0x41>",
]
SPACES = [" "] * 12 + [
    *("", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n ", "\r", "\x0b", "\x0c", "\x1c", "\0"),
    *("\x85", "\xa0", "\u180e", "\u2003", "\u2028", "\u200b", "\u3000", "\ufeff", ".\n\n"),
]


def random_characters(rng):
    """Neighbours in Unicode 3.2, on which every library's tables agree."""
    first = rng.choice(
        [rng.randrange(0x3000), rng.randrange(0xD000), rng.randrange(0xF900, 0x20100)]
    )
    characters = (chr(first + rng.randrange(64)) for _ in range(rng.randrange(1, 9)))
    return "".join(c for c in characters if unicodedata.ucd_3_2_0.category(c) != "Cn")


def prose(rng, words):
    parts = []
    for _ in range(words):
        word = rng.choice(WORDS) if rng.random() < 0.85 else random_characters(rng)
        if rng.random() < 0.1:
            word = unicodedata.normalize("NFD", word)
        parts += [rng.choice(SPACES), word * (rng.randrange(2, 40) if rng.random() < 0.01 else 1)]
    return "".join(parts) + rng.choice(SPACES)


def mixed_texts(total_bytes, seed=0):
    rng = random.Random(seed)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    while total_bytes > 0:
        code = rng.choice(sources).read_text(errors="replace")
        start = rng.randrange(len(code))
        text = prose(rng, rng.randrange(1, 300)) + "x" + code[start : start + rng.randrange(2000)]
        total_bytes -= len(text.encode())
        yield text
