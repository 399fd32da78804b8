"""Compares firn's renderings with apply_chat_template's, for every template that TRL ships.

Usage: compare_templates.py [NAME...]; with names, it also prints the trained text.
"""

import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import trl
from chats import CHATS, byte_tokenizer, render
from common import run_firn, write_lines


def check_labels(text, trained):
    """In these chats the assistant's text starts with A or R, and the others' with Q, S or T."""
    missing = [mark for mark in re.findall(r"\b[AR]\d ", text) if mark not in trained]
    return "labels wrong" if missing or re.search(r"\b[QT]\d ", trained) else "equal"


def compare(tokenizer, chat, folder, verbose):
    try:
        wanted = render(tokenizer, chat)
    except Exception:  # whatever the template raises, firn must refuse too
        wanted = None
    write_lines(folder / "chat.jsonl", [chat])
    result = run_firn(
        "data",
        model_name_or_path=folder,
        dataset_name=folder / "chat.jsonl",
        dump=True,
        max_length=1 << 16,
        cache_dir=folder,
    )
    if result.returncode == 2:
        return "both refuse" if wanted is None else f"refused: {result.stderr[-400:]}"
    if not result.stdout:
        return "no labels" if result.returncode == 0 else f"crashed: {result.stderr}"
    sample = json.loads(result.stdout)
    text = tokenizer.decode(sample["input_ids"])
    trained = tokenizer.decode([label for label in sample["labels"] if label != -100])
    if verbose:
        print(repr(trained))
    return check_labels(text, trained) if text == wanted else f"differs: {text!r} != {wanted!r}"


def main():
    outcomes = Counter()
    for path in sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja")):
        if sys.argv[1:] and path.stem not in sys.argv[1:]:
            continue
        tokenizer = byte_tokenizer(path.read_text())
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            for number, chat in enumerate(CHATS):
                outcome = compare(tokenizer, chat, Path(folder), verbose=len(sys.argv) > 1)
                outcomes[outcome.split(":")[0]] += 1
                if outcome not in ("equal", "both refuse"):
                    print(f"{path.stem}, chat {number}: {outcome}")
    print(dict(outcomes))
    sys.exit(not set(outcomes) <= {"equal", "both refuse", "no labels"})


main()
