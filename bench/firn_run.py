"""Trains a shape with firn on random tokens."""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

from measure import FIRN, Measured, measure
from shapes import LEARNING_RATE, SHAPES


def train(
    shape: str, tokens: int, launcher: list[str], **given: object
) -> tuple[list[dict[str, Any]], Measured]:
    """Returns the metrics of each step, and what the process took."""
    config = SHAPES[shape]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        with (folder / "ids.jsonl").open("w") as data:
            for _ in range(256):
                ids = random.choices(range(config["vocab_size"]), k=tokens)
                print(json.dumps({"input_ids": ids}), file=data)
        settings = {
            "model_name_or_path": folder,
            "from_scratch": True,
            "dataset_name": folder / "ids.jsonl",
            "max_length": tokens,
            "per_device_train_batch_size": 1,
            "device": "cpu",
            "bf16": True,
            "gradient_checkpointing": False,
            "learning_rate": LEARNING_RATE,
            "logging_steps": 1,
            "save_strategy": "no",
            "cache_dir": folder,
            "output_dir": folder / "run",
        } | given
        flags = [f"--{key}={value}" for key, value in settings.items()]
        run = measure([*launcher, FIRN, "train", *flags])
        lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines], run
