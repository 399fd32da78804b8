"""The peer: TRL's SFTTrainer with LoRA, a chat a micro-batch so that nothing is padded."""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from importlib import import_module

import peft
import torch
import transformers
from peer import DTYPE, create_model
from shapes import LEARNING_RATE, LORA_ALPHA, LORA_RANK, SHAPES

# By name, so that the type check needs neither.
datasets = import_module("datasets")
trl = import_module("trl")

WARM_UP_CHATS = 3  # which compile, and aren't counted


def seconds_a_chat(options: argparse.Namespace, folder: str) -> float:
    model = create_model(options.shape)
    if options.compile:
        for block in model.model.layers:
            block.forward = torch.compile(block.forward, dynamic=True)
    with open(options.samples) as lines:
        records = [json.loads(line) for line in lines][: options.chats]
    trainer = trl.SFTTrainer(
        model,
        args=trl.SFTConfig(
            folder,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=128,
            max_length=None,
            num_train_epochs=1,
            learning_rate=LEARNING_RATE,
            optim="adamw_torch_fused",
            save_strategy="no",
            report_to="none",
            dataset_kwargs={"skip_prepare_dataset": True},
        ),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.GPT2Tokenizer(vocab={"<|endoftext|>": 0}, merges=[]),
        peft_config=peft.LoraConfig(
            r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    trainer.model.to(DTYPE)
    ends: list[float] = []
    clock = transformers.TrainerCallback()
    clock.on_substep_end = clock.on_step_end = lambda *_, **__: ends.append(time.perf_counter())
    trainer.add_callback(clock)
    trainer.train()
    return (ends[-1] - ends[WARM_UP_CHATS - 1]) / (len(ends) - WARM_UP_CHATS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("samples", help="a JSONL file of input_ids and labels")
    parser.add_argument("--chats", type=int, required=True)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        seconds = seconds_a_chat(options, folder)
    print(json.dumps({"seconds_a_chat": seconds}))


if __name__ == "__main__":
    main()
