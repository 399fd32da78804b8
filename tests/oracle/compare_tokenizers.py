"""Compares firn's ids with the tokenizers library's on 10 MB of mixed text.

Usage: compare_tokenizers.py FOLDER_OR_HUB_ID...
"""

import sys
import tempfile
from pathlib import Path

from common import firn, write_lines
from huggingface_hub import hf_hub_download
from mixed_text import mixed_texts
from tokenizers import Tokenizer


def count_differences(name, texts, data):
    file = Path(name, "tokenizer.json")
    oracle = Tokenizer.from_file(str(file) if file.exists() else hf_hub_download(name, file.name))
    samples = firn(
        "data",
        model_name_or_path=name,
        dataset_name=data,
        max_length=1 << 20,
        dump=True,
        cache_dir=data.parent,
    )
    differences = 0
    for text, wanted, sample in zip(texts, oracle.encode_batch(texts), samples, strict=True):
        ids = sample["input_ids"]
        if wanted.ids not in (ids, ids[:-1]):  # firn ends a text with the end token
            differences += 1
            at = next(i for i, (a, b) in enumerate(zip(ids, wanted.ids, strict=False)) if a != b)
            start = wanted.offsets[at][0]
            print(f"  differs at {ascii(text[max(start - 5, 0) : start + 10])}")
    return differences


def main():
    texts = list(mixed_texts(10_500_000))
    total = 0
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "texts.jsonl")
        write_lines(data, [{"text": text} for text in texts])
        for name in sys.argv[1:]:
            differences = count_differences(name, texts, data)
            print(f"{name}: {differences} of {len(texts)} texts differ")
            total += differences
    sys.exit(total > 0)


main()
