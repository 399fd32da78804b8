"""Trains a tiny model for many steps, and prints its memory and step time in each tenth."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from firn_run import prepare
from measure import FIRN, anonymous_bytes
from shapes import SHAPES

PARTS = 10
TINY = {"vocab_size": 256, "hidden_size": 36, "intermediate_size": 64, "num_hidden_layers": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20000)
    steps = parser.parse_args().steps
    SHAPES["tiny"] = SHAPES["smollm2-135m"] | TINY
    settings: dict[str, object] = {
        "max_steps": steps,
        "eval_fraction": 0.02,
        "eval_steps": 100,
        "save_strategy": "steps",
        "save_steps": 100,
        "save_total_limit": 2,
    }
    with tempfile.TemporaryDirectory() as name:
        flags = prepare(Path(name), "tiny", 32, settings)
        process = subprocess.Popen([FIRN, "train", *flags], stderr=subprocess.DEVNULL)
        samples = []
        while process.poll() is None:
            samples.append(anonymous_bytes(process.pid))
            time.sleep(0.05)
        lines = (Path(name) / "run" / "metrics.jsonl").read_text().splitlines()
    seconds = [json.loads(line)["step_seconds"] for line in lines]
    for part in range(PARTS):
        own = seconds[part * len(seconds) // PARTS : (part + 1) * len(seconds) // PARTS]
        memory = samples[part * len(samples) // PARTS : (part + 1) * len(samples) // PARTS]
        print(
            f"to step {(part + 1) * len(seconds) // PARTS:6}: {1e3 * statistics.median(own):.3f} ms"
            f" a step, {statistics.median(memory) / 2**20:.2f} MiB"
        )


if __name__ == "__main__":
    main()
