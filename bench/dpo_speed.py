"""Alternates firn and TRL's DPOTrainer on an epoch of pairs, in bf16 with LoRA, and prints ratios.

firn is charged its whole process: start, reference pass, steps and saving. TRL is charged only its
median step and reference batch after warm-up. Answers are equally long, so that it pads nothing.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

from firn_run import train
from measure import measure
from shapes import LORA_ALPHA, LORA_RANK, SHAPES

WARM_UP_STEPS = 2
PEERS = {
    "eager": [],
    "eager-precomputed": ["--precompute"],
    "compiled": ["--compile"],
    "compiled-precomputed": ["--compile", "--precompute"],
}


def write_pairs(path: Path, options: argparse.Namespace) -> None:
    words = range(SHAPES[options.shape]["vocab_size"])
    lengths = {
        "prompt_ids": options.prompt_tokens,
        "chosen_ids": options.answer_tokens,
        "rejected_ids": options.answer_tokens,
    }
    with path.open("w") as data:
        for _ in range(options.steps * options.batch):
            pair = {name: random.choices(words, k=length) for name, length in lengths.items()}
            print(json.dumps(pair), file=data)


def time_firn(pairs: Path, options: argparse.Namespace) -> float:
    """Returns the seconds of an epoch, as time_trl does."""
    _, run = train(
        options.shape,
        options.prompt_tokens + options.answer_tokens,
        [],
        objective="dpo",
        dataset_name=pairs,
        use_peft=True,
        lora_r=LORA_RANK,
        lora_alpha=LORA_ALPHA,
        lora_target_modules="all-linear",
        per_device_train_batch_size=options.batch,
        num_train_epochs=1,
    )
    return run.seconds


def time_trl(pairs: Path, options: argparse.Namespace, flags: list[str]) -> float:
    script = Path(__file__).with_name("trl_dpo.py")
    command = [sys.executable, str(script), options.shape, str(pairs), f"--batch={options.batch}"]
    parts: dict[str, list[float]] = json.loads(measure(command + flags).output)
    return sum(
        len(part) * statistics.median(part[WARM_UP_STEPS:]) for part in parts.values() if part
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--answer-tokens", type=int, default=128)
    parser.add_argument("--batch", type=int, default=2, help="pairs in a step")
    parser.add_argument("--steps", type=int, default=6, help="in the epoch, with two of warm-up")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    if options.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be more than {WARM_UP_STEPS}")

    rates: dict[str, list[float]] = {name: [] for name in ["firn", *options.peers]}
    with tempfile.TemporaryDirectory() as folder:
        pairs = Path(folder) / "pairs.jsonl"
        write_pairs(pairs, options)
        for _ in range(options.rounds):
            for name, runs in rates.items():
                seconds = (
                    time_firn(pairs, options)
                    if name == "firn"
                    else time_trl(pairs, options, PEERS[name])
                )
                runs.append(options.steps * options.batch / seconds)
    medians = {name: statistics.median(runs) for name, runs in rates.items()}
    for name, runs in rates.items():
        print(f"{name:21} {medians[name]:6.3f} pairs/s ({min(runs):.3f} to {max(runs):.3f})")
    best = max(medians[name] for name in options.peers)
    print(f"firn: {medians['firn'] / best:.2f} x TRL's fastest setting")


if __name__ == "__main__":
    main()
