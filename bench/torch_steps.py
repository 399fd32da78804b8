"""The peer: trains a shape with PyTorch on random tokens, and prints each step's seconds."""

import argparse
import contextlib
import json
import os
import time

import peft
import torch
from peer import create_model
from shapes import EXPERT_STACKS, LEARNING_RATE, LORA_ALPHA, LORA_RANK, SHAPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--tokens", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    for flag in ("--lora", "--lora-experts", "--compile", "--recompute"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()

    model = create_model(options.shape).train()
    vocabulary = model.config.vocab_size
    if options.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if options.lora:
        # Listed, since PEFT's all-linear would also take the routed experts of some models.
        linears = [
            name for name, module in model.model.named_modules() if type(module) is torch.nn.Linear
        ]
        adapter = peft.LoraConfig(
            r=LORA_RANK,
            lora_alpha=LORA_ALPHA,
            target_modules=linears,
            target_parameters=EXPERT_STACKS if options.lora_experts else None,
        )
        peft.get_peft_model(model, adapter, autocast_adapter_dtype=False)
    model.to(options.device)
    device = torch.get_device_module(options.device)
    if options.compile:
        for block in model.model.layers:
            block.forward = torch.compile(block.forward)
        model.loss_function = torch.compile(model.loss_function)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, lr=LEARNING_RATE, fused=True)

    is_distributed = "WORLD_SIZE" in os.environ  # under torchrun
    if is_distributed:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    seconds = []
    for _ in range(options.steps):
        batches = torch.randint(vocabulary, (options.accumulation, 1, options.tokens))
        batches = batches.to(options.device)
        start = time.perf_counter()
        for number, ids in enumerate(batches, 1):
            waits = is_distributed and number < options.accumulation
            with model.no_sync() if waits else contextlib.nullcontext():
                model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    if os.environ.get("RANK", "0") == "0":
        peak = 0 if options.device == "cpu" else device.max_memory_reserved()
        print(json.dumps({"seconds": seconds, "device_bytes": peak}))


if __name__ == "__main__":
    main()
