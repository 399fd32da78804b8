"""Alternates firn, eager PyTorch and compiled PyTorch on one shape in bf16, and prints ratios."""

import argparse
import json
import statistics
import sys
from pathlib import Path

from firn_run import train
from measure import measure
from shapes import EXPERT_STACKS, LORA_ALPHA, LORA_RANK, SHAPES

TORCH_DEVICES = {"cpu": "cpu", "cuda": "cuda", "hip": "cuda", "opencl": "xpu"}

Timing = tuple[
    list[float], int
]  # each step's seconds, and the peak bytes of the process or its GPU


def run_firn(options: argparse.Namespace) -> Timing:
    steps, run = train(
        options.shape,
        options.tokens,
        [],
        device=options.device,
        gradient_checkpointing=options.recompute,
        use_peft=options.lora,
        lora_r=LORA_RANK,
        lora_alpha=LORA_ALPHA,
        lora_dropout=0,
        lora_target_modules="all-linear",
        lora_target_parameters=",".join(EXPERT_STACKS * options.lora_experts),
        max_steps=options.steps,
        profile=options.profile,
    )
    if options.profile:
        print(run.log[run.log.index("profile of") :])
    peak = run.peak_bytes if options.device == "cpu" else steps[0]["memory_bytes"]
    return [step["step_seconds"] for step in steps], peak


def run_torch(options: argparse.Namespace, compiled: bool) -> Timing:
    flags = {
        "--lora": options.lora,
        "--lora-experts": options.lora_experts,
        "--recompute": options.recompute,
        "--compile": compiled,
    }
    script = Path(__file__).with_name("torch_steps.py")
    sizes = [f"--tokens={options.tokens}", f"--steps={options.steps}"]
    sizes.append(f"--device={TORCH_DEVICES[options.device]}")
    chosen = [flag for flag, on in flags.items() if on]
    run = measure([sys.executable, str(script), options.shape, *sizes, *chosen])
    result = json.loads(run.output)
    return result["seconds"], result["device_bytes"] or run.peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--lora-experts", action="store_true", help="with --lora")
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--device", choices=TORCH_DEVICES, default="cpu")
    parser.add_argument("--alone", action="store_true", help="without PyTorch")
    parser.add_argument("--profile", action="store_true", help="print firn's after each run")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=6, help="in a run, with those of warm-up")
    parser.add_argument("--warm-up", type=int, default=2, help="steps that aren't timed")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    names = ["firn"] if options.alone else ["firn", "eager", "compiled"]
    seconds: dict[str, list[float]] = {name: [] for name in names}
    memory = dict.fromkeys(seconds, sys.maxsize)
    for _ in range(options.rounds):
        for name, steps in seconds.items():
            times, peak = (
                run_firn(options) if name == "firn" else run_torch(options, name == "compiled")
            )
            steps += times[options.warm_up :]
            memory[name] = min(memory[name], peak)
    rates = {name: options.tokens / statistics.median(steps) for name, steps in seconds.items()}
    for name, rate in rates.items():
        print(f"{name:9} {rate:8.1f} tokens/s {memory[name] / 2**30:6.2f} GiB")
    if options.alone:
        return
    speed = rates["firn"] / max(rates["eager"], rates["compiled"])
    share = memory["firn"] / min(memory["eager"], memory["compiled"])
    print(f"firn: {speed:.2f} x the faster PyTorch, in {share:.2f} x the smaller one's memory")


if __name__ == "__main__":
    main()
