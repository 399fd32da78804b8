"""Compares the step time that `firn plan` predicts for this machine with a run's, in turns."""

import statistics

from firn_run import plan, train

ROUNDS = 3
CASES: list[tuple[str, int, dict[str, object]]] = [
    ("smollm2-135m", 1024, {}),
    ("qwen3.5-200m", 1024, {"use_peft": True, "lora_target_modules": "all-linear"}),
    ("qwen3-moe-300m", 1024, {"use_peft": True, "lora_target_modules": "all-linear"}),
    ("qwen3-0.6b", 1024, {"use_peft": True, "gradient_checkpointing": True}),
]


def main() -> None:
    for shape, tokens, given in CASES:
        ratios = []
        for _ in range(ROUNDS):
            planned = plan(shape, tokens, **given)
            steps, _run = train(shape, tokens, [], max_steps=4, is_trial=True, **given)
            assert planned["memory_bytes"] == steps[0]["memory_bytes"]
            measured = statistics.median(step["step_seconds"] for step in steps[1:])
            ratios.append(planned["step_seconds"] / measured)
        print(f"{shape}: planned over measured", *(f"{ratio:.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
