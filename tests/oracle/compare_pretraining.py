"""Pretrains the laptop example's GPT for 200 steps in PyTorch and in firn, from the same start.

firn runs in one process and on 8 ranks. The text is the start of Python's own library.
"""

import subprocess
import sysconfig
import tempfile
from pathlib import Path

import torch
import transformers
from common import FIRN, ROOT, firn, read_lines, write_lines

STEPS, ROWS, WARMUP, RATE, DECAY = 200, 8, 20, 1e-3, 0.1
GRID = ["--tensor_parallel=2", "--pipeline_parallel=2", "--per_device_train_batch_size=2"]


def train_with_pytorch(start, rows):
    model = transformers.AutoModelForCausalLM.from_pretrained(start, dtype="float32").train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": DECAY},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimiser = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95))
    schedule = transformers.get_cosine_schedule_with_warmup(optimiser, WARMUP, STEPS)
    for ids in torch.tensor(rows[: STEPS * ROWS]).split(ROWS):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        yield loss.item()


def compare(folder):
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
    write_lines(folder / "text.jsonl", ({"text": path.read_text()} for path in sources))
    data = {
        "objective": "pretrain",
        "model_name_or_path": ROOT / "examples" / "pretrain" / "laptop",
        "from_scratch": True,
        "dataset_name": folder / "text.jsonl",
        "shuffle_dataset": False,
        "cache_dir": folder,
    }
    rows = [row["input_ids"] for row in firn("data", dump=True, **data)]
    firn("train", max_steps=1, learning_rate=0, output_dir=folder / "start", **data)
    wanted = list(train_with_pytorch(folder / "start", rows))
    settings = data | {
        "max_steps": STEPS,
        "learning_rate": RATE,
        "lr_scheduler_type": "cosine",
        "warmup_steps": WARMUP,
        "weight_decay": DECAY,
        "adam_beta2": 0.95,
        "logging_steps": 1,
    }
    flags = [f"--{key}={value}" for key, value in settings.items()]
    for ranks, bf16, tolerance in ((1, False, 1e-3), (8, False, 1e-3), (1, True, 0.02)):
        result = folder / f"run-{ranks}-{bf16}"
        layout = [*GRID, "--gradient_accumulation_steps=2"] if ranks > 1 else []
        command = [FIRN, "train", *flags, *layout, f"--bf16={bf16}", f"--output_dir={result}"]
        subprocess.run(["mpiexec", "-n", str(ranks), *command], check=True, capture_output=True)
        losses = [line["loss"] for line in read_lines(result / "metrics.jsonl")]
        worst = max(abs(got / loss - 1) for got, loss in zip(losses, wanted, strict=True))
        print(
            f"{ranks} ranks, bf16 {bf16}: {losses[0]:.4f} to {losses[-1]:.4f}, within {worst:.4%}"
        )
        assert worst < tolerance


with tempfile.TemporaryDirectory() as name:
    compare(Path(name))
