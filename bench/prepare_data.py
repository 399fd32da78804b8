"""Alternates `firn data` and apply_chat_template with batched tokenising on a chat file."""

import argparse
import itertools
import json
import random
import shutil
import statistics
import sys
import sysconfig
import tempfile
from pathlib import Path

from measure import FIRN, Measured, measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_chats(path: Path, megabytes: int) -> None:
    """Turns of long-tailed lengths, cut from the code and prose of Python's own library."""
    rng = random.Random(0)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    corpus = " ".join("".join(file.read_text(errors="replace") for file in sources).split(" " * 4))
    with path.open("w") as file:
        while file.tell() < megabytes * 1_000_000:
            messages = []
            for role in ["user", "assistant"] * rng.randint(1, 3):
                start = rng.randrange(len(corpus))
                text = corpus[start : start + 10 + int(rng.lognormvariate(5.5, 1))]
                messages.append({"role": role, "content": text})
            print(json.dumps({"messages": messages}), file=file)


def prepare_with_transformers(path: Path) -> None:
    """The peer finds no labels and stores nothing, so it does less than firn."""
    import transformers

    # AutoTokenizer would leave out a step of this model's tokenizer.json, and give other tokens.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(MODEL)
    tokens = 0
    with path.open() as file:
        while chats := [json.loads(line)["messages"] for line in itertools.islice(file, 1000)]:
            texts = tokenizer.apply_chat_template(chats, tokenize=False)
            batch = tokenizer(texts, add_special_tokens=False, return_attention_mask=False)
            tokens += sum(map(len, batch["input_ids"]))
    print(json.dumps({"tokens": tokens}))


def run_firn(data: Path, max_length: int) -> Measured:
    cache = data.with_name("cache")
    shutil.rmtree(cache, ignore_errors=True)
    flags = [f"--dataset_name={data}", f"--cache_dir={cache}", f"--max_length={max_length}"]
    return measure([FIRN, "data", f"--model_name_or_path={MODEL}", "--json", *flags])


def compare(data: Path, rounds: int) -> None:
    write_chats(data, 100)
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(run_firn(data, 1 << 20))
        theirs.append(measure([sys.executable, __file__, f"--peer={data}"]))
    if json.loads(ours[0].output)["tokens"] != json.loads(theirs[0].output)["tokens"]:
        sys.exit("firn and transformers count different tokens")
    small, peer = (statistics.median(run.seconds for run in runs) for runs in (ours, theirs))
    print(f"100 MB: firn {small:.1f} s, transformers {peer:.1f} s: {peer / small:.1f} x as fast")
    write_chats(data, 1000)
    large = run_firn(data, 2048)
    print(f"1 GB: firn {large.seconds:.1f} s, {large.seconds / small:.1f} x its time for 100 MB")
    print(f"memory that no file backs: {large.peak_anonymous_bytes / 1e6:.0f} MB")
    print(f"rows of 2,048 are {json.loads(large.output)['packing_efficiency']:.2%} full")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        prepare_with_transformers(options.peer)
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder, "chats.jsonl"), options.rounds)


if __name__ == "__main__":
    main()
