"""Times shared prefixes: firn with and without, or an epoch of chats against TRL's SFTTrainer."""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from firn_run import train
from measure import measure
from shapes import LORA_ALPHA, LORA_RANK, SHAPES

PREFIX = 1000
LORA = {
    "use_peft": True,
    "lora_r": LORA_RANK,
    "lora_alpha": LORA_ALPHA,
    "lora_dropout": 0,
    "lora_target_modules": "all-linear",
}


def write_samples(path: Path, shape: str, prompts: int, own_lengths: list[int]) -> None:
    """Each sample is one of the prompts, which isn't trained, and then tokens of its own."""
    words = range(SHAPES[shape]["vocab_size"])
    beginnings = [random.choices(words, k=PREFIX) for _ in range(prompts)]
    with path.open("w") as data:
        for length in own_lengths:
            own = random.choices(words, k=length)
            record = {"input_ids": random.choice(beginnings) + own, "labels": [-100] * PREFIX + own}
            print(json.dumps(record), file=data)


def compare_with_itself(shape: str, path: Path) -> None:
    write_samples(path, shape, 1, [100] * 16)
    seconds = {}
    for shares in (True, False):
        steps, _ = train(
            shape,
            PREFIX + 100,
            [],
            dataset_name=path,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=4,
            max_steps=1,
            share_prefixes=shares,
            **LORA,
        )
        step = steps[0]
        seconds[shares] = step["step_seconds"]
        print(
            f"share_prefixes {shares!s:5} {seconds[shares]:6.2f} s a step, "
            f"loss {step['loss']:.5f}, grad_norm {step['grad_norm']:.5f}"
        )
    print(f"sharing: {seconds[False] / seconds[True]:.2f} x")


def compare_with_trl(shape: str, path: Path, peer_chats: int) -> None:
    chats = 256
    write_samples(path, shape, 5, [random.randint(40, 200) for _ in range(chats)])
    script = str(Path(__file__).with_name("trl_sft.py"))
    ours = []
    theirs = []
    for flags in ([], ["--compile"]):
        _, run = train(
            shape,
            PREFIX + 200,
            [],
            dataset_name=path,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=32,
            num_train_epochs=1,
            **LORA,
        )
        ours.append(run.seconds)
        peer = measure([sys.executable, script, shape, str(path), f"--chats={peer_chats}", *flags])
        theirs.append(json.loads(peer.output)["seconds_a_chat"] * chats)
        print(f"an epoch: firn {ours[-1]:.0f} s, TRL {' '.join(flags)} {theirs[-1]:.0f} s")
    print(f"firn: {min(theirs) / min(ours):.1f} x the faster TRL")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--trl", action="store_true")
    parser.add_argument("--peer-chats", type=int, default=256, help="fewer are scaled to an epoch")
    options = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "samples.jsonl"
        if options.trl:
            compare_with_trl(options.shape, path, options.peer_chats)
        else:
            compare_with_itself(options.shape, path)


if __name__ == "__main__":
    main()
