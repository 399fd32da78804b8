"""Measures each rank's peak memory under the four ZeRO stages, against what the stage predicts.

Rows are short, so that activations don't count. A run of a tiny model gives the memory of the
program and of MPI, which is taken off.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from firn_run import train
from shapes import SHAPES

RANKS = 4
TOKENS = 8
# Bytes a parameter in bf16, in the order in which the stages shard them.
OPTIMISER, GRADIENT, VALUE = 12, 4, 2
SHAPE = "smollm2-135m"
PARAMETERS = 134_515_008


def watch(peaks: Path, command: list[str]) -> None:
    """Runs one rank, with the launcher's descriptors, and notes its peak."""
    status = subprocess.run(command, close_fds=False, check=False).returncode
    with peaks.open("a") as file:
        print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=file)
    sys.exit(status)


def peak_bytes(shape: str, stage: int) -> tuple[int, int]:
    """Of the fullest rank: measured, and as firn's table has it."""
    with tempfile.NamedTemporaryFile("r") as peaks:
        launcher = ["mpiexec", "-n", str(RANKS), sys.executable, __file__, "--watch", peaks.name]
        steps, _ = train(
            shape, TOKENS, launcher, zero_stage=stage, max_steps=2, save_strategy="steps"
        )
        return max(map(int, peaks)), steps[0]["memory_bytes"]


def main() -> None:
    if sys.argv[1:2] == ["--watch"]:
        watch(Path(sys.argv[2]), sys.argv[3:])
    argparse.ArgumentParser(description=__doc__).parse_args()
    SHAPES["tiny"] = SHAPES[SHAPE] | {"num_hidden_layers": 1, "vocab_size": 64}
    process, tensors = peak_bytes("tiny", 0)
    program = process - tensors
    print(f"the program and MPI: {program / 2**20:.0f} MiB")
    for stage in range(4):
        parts = [OPTIMISER, GRADIENT, VALUE]
        predicted = PARAMETERS * (sum(parts[:stage]) / RANKS + sum(parts[stage:]))
        process, tensors = peak_bytes(SHAPE, stage)
        measured = process - program
        sizes = {"measured": measured, "firn's table": tensors, "formula": predicted}
        listed = ", ".join(f"{name} {size / 2**20:.0f} MiB" for name, size in sizes.items())
        print(f"ZeRO {stage}: {listed}: {measured / predicted - 1:+.1%}")


if __name__ == "__main__":
    main()
