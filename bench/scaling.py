"""Alternates firn on one rank, firn on two with ZeRO-2, and PyTorch's DDP over gloo on two.

Each rank has one thread and takes 8 micro-batches a step, in full training in bf16.
"""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from firn_run import train
from measure import measure
from shapes import SHAPES

ACCUMULATION = 8


def run_firn(options: argparse.Namespace, ranks: int) -> list[float]:
    steps, _ = train(
        options.shape,
        options.tokens,
        ["mpiexec", "-n", str(ranks)],
        zero_stage=2,
        gradient_accumulation_steps=ACCUMULATION,
        max_steps=options.steps,
    )
    return [step["step_seconds"] for step in steps]


def run_torch(options: argparse.Namespace, compiled: bool) -> list[float]:
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = str(Path(__file__).with_name("torch_steps.py"))
    flags = [f"--tokens={options.tokens}", f"--steps={options.steps}", *["--compile"] * compiled]
    command = [sys.executable, *launcher, script, options.shape, *flags]
    run = measure([*command, f"--accumulation={ACCUMULATION}"])
    seconds: list[float] = json.loads(run.output)["seconds"]
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES, nargs="?", default="smollm2-135m")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=3, help="in a run, with one of warm-up")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    runs: dict[str, tuple[int, Callable[[], list[float]]]] = {
        "firn, 1 rank": (1, lambda: run_firn(options, 1)),
        "firn, 2 ranks": (2, lambda: run_firn(options, 2)),
        "DDP, eager": (2, lambda: run_torch(options, False)),
        "DDP, compiled": (2, lambda: run_torch(options, True)),
    }
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(options.rounds):
        for name, (_ranks, run) in runs.items():
            seconds[name] += run()[1:]
    rates = [
        ranks * ACCUMULATION * options.tokens / statistics.median(seconds[name])
        for name, (ranks, _run) in runs.items()
    ]
    for name, rate in zip(runs, rates, strict=True):
        print(f"{name:14} {rate:7.0f} tokens/s")
    alone, together, *peers = rates
    print(f"firn: {together / alone / 2:.1%} of twice one rank, {together / max(peers):.2f} x DDP")


if __name__ == "__main__":
    main()
