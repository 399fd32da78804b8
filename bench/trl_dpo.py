"""The peer: an epoch of TRL's DPO with LoRA. Prints each step's and reference batch's seconds."""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import peft
import torch
import transformers
from peer import DTYPE, create_model
from shapes import LEARNING_RATE, LORA_ALPHA, LORA_RANK, SHAPES

# By name, so that the type check needs neither.
datasets = import_module("datasets")
trl = import_module("trl")


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def call(*arguments: object) -> object:
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    return call


def train(options: argparse.Namespace, folder: str) -> dict[str, list[float]]:
    steps: list[float] = []
    reference: list[float] = []
    model = create_model(options.shape)
    if options.compile:
        for block in model.model.layers:
            block.forward = torch.compile(block.forward)
    # The pairs are ids already, and the reference is precomputed while the trainer is made.
    trl.DPOTrainer._prepare_dataset = lambda _, dataset, *__: dataset
    trl.DPOTrainer.compute_ref_log_probs = timed(trl.DPOTrainer.compute_ref_log_probs, reference)
    with open(options.pairs) as lines:
        pairs = datasets.Dataset.from_list([json.loads(line) for line in lines])
    trainer = trl.DPOTrainer(
        model,
        args=trl.DPOConfig(
            folder,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            precompute_ref_log_probs=options.precompute,
            per_device_train_batch_size=options.batch,
            max_length=None,
            num_train_epochs=1,
            learning_rate=LEARNING_RATE,
            optim="adamw_torch_fused",
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=pairs,
        processing_class=transformers.GPT2Tokenizer(vocab={"<|endoftext|>": 0}, merges=[]),
        peft_config=peft.LoraConfig(
            r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    trainer.model.to(DTYPE)
    clock = transformers.TrainerCallback()
    clock.on_step_begin = lambda *_, **__: steps.append(-time.perf_counter())
    clock.on_step_end = lambda *_, **__: steps.append(steps.pop() + time.perf_counter())
    trainer.add_callback(clock)
    trainer.train()
    return {"steps": steps, "reference": reference}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("pairs", help="a JSONL file of prompt_ids, chosen_ids and rejected_ids")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--precompute", action="store_true", help="else the adapter is turned off")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        seconds = train(options, folder)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
