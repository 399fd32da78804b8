"""Writes tests/fixtures/models: tiny models of odd sizes, and what PyTorch makes of them."""

import json
import random
import shutil

import peft
import torch
import transformers
from common import FIXTURES, write_lines

FOLDER = FIXTURES / "models"
VOCABULARY = 263
SETTINGS = {
    "per_device_train_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "max_steps": 6,
    "learning_rate": 0.004,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 1,
    "weight_decay": 0.3,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-6,
    "max_grad_norm": 0.7,
    "shuffle_dataset": False,
    "logging_steps": 1,
    "bf16": False,
}
LENGTHS = [7, 63, 2, 301, 64, 17, 65, 129, 3, 40, 128, 11, 33, 5]
PROMPT = "Firn is old snow. " * 30  # longer than the chunks in which firn reads a prompt
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 18,
    "num_hidden_layers": 2,
    "intermediate_size": 29,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
    "rope_theta": 500.0,
}
MODELS = {
    "gpt2": (
        torch.float32,
        {
            "model_type": "gpt2",
            "vocab_size": VOCABULARY,
            "n_embd": 15,
            "n_head": 3,
            "n_layer": 2,
            "n_inner": 37,
            "n_positions": 570,
            "attn_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "resid_pdrop": 0.0,
            "scale_attn_by_inverse_layer_idx": True,
            "bos_token_id": None,
            "eos_token_id": None,
        },
    ),
    "llama": (
        torch.bfloat16,
        DECODER
        | {
            "model_type": "llama",
            "rope_parameters": LLAMA3_ROPE,
            "attention_bias": True,
            "mlp_bias": True,
            "pad_token_id": 5,
            "rms_norm_eps": 1e-3,
        },
    ),
    "qwen2": (torch.float16, DECODER | {"model_type": "qwen2", "tie_word_embeddings": True}),
    "qwen3": (
        torch.bfloat16,
        DECODER
        | {
            "model_type": "qwen3",
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 10,
        },
    ),
}
ADAPTERS = {
    "llama": {
        "target_modules": ["k_proj", "v_proj", "up_proj", "0.self_attn.o_proj"],
        "use_rslora": True,
    },
}


def make_samples():
    rng = random.Random(0)
    samples = []
    for length in LENGTHS:
        ids = [rng.randrange(rng.choice([8, VOCABULARY])) for _ in range(length)]
        prompt = rng.randrange(length) // rng.choice([1, 8])
        samples.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    samples[1]["labels"][-1] = 9  # a label that isn't its own token
    return samples


def shake(parameters):
    """So that no bias is zero, no norm weight one, and attention not uniform."""
    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(0.2 * torch.randn_like(parameter))


def as_transformers_4(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["torch_dtype"] = config.pop("dtype")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def mean_loss(model, samples):
    """Each sample runs alone, which is what packing must equal."""
    total = 0
    for sample in samples:
        logits = model(input_ids=torch.tensor([sample["input_ids"]]), use_cache=False).logits[0]
        labels = torch.tensor(sample["labels"][1:])
        total = total + torch.nn.functional.cross_entropy(logits[:-1], labels, reduction="sum")
    return total / sum(label != -100 for sample in samples for label in sample["labels"][1:])


def train(model, samples):
    trainer = transformers.Trainer.__new__(transformers.Trainer)
    decayed = trainer.get_decay_parameter_names(model)
    groups = [
        {"params": [weight], "weight_decay": SETTINGS["weight_decay"] * (name in decayed)}
        for name, weight in model.named_parameters()
        if weight.requires_grad
    ]
    optimiser = torch.optim.AdamW(
        groups, SETTINGS["learning_rate"], (0.9, SETTINGS["adam_beta2"]), SETTINGS["adam_epsilon"]
    )
    schedule = transformers.get_scheduler("cosine", optimiser, 1, SETTINGS["max_steps"])
    batches = [samples[first : first + 6] for first in range(0, len(samples), 6)]
    steps = []
    for step in range(SETTINGS["max_steps"]):
        loss = mean_loss(model, batches[step % len(batches)])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), SETTINGS["max_grad_norm"])
        rate = schedule.get_last_lr()[0]
        steps.append({"loss": loss.item(), "grad_norm": norm.item(), "learning_rate": rate})
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    return {"steps": steps, "final_loss": mean_loss(model, samples).item()}


def continue_prompt(model):
    ids = list(PROMPT.encode())
    for _ in range(12):
        ids.append(
            model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item()
        )
    return ids[len(PROMPT) :]


def make_model(name, dtype, config, samples):
    folder = FOLDER / name
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    shake(model.parameters())
    model.to(dtype).save_pretrained(folder, max_shard_size="12KB" if name == "llama" else "1GB")
    (folder / "generation_config.json").unlink()
    if name == "llama":
        as_transformers_4(folder)
    targets = ADAPTERS.get(name, {"target_modules": "all-linear"})
    adapted = peft.get_peft_model(load(folder), peft.LoraConfig(r=3, lora_alpha=5, **targets))
    shake(weight for weight in adapted.parameters() if weight.requires_grad)
    adapted.peft_config["default"].base_model_name_or_path = None
    adapted.base_model.model.name_or_path = None
    adapted.save_pretrained(folder / "adapter")
    (folder / "adapter" / "README.md").unlink()
    expected = {
        "continuation": continue_prompt(load(folder)),
        "full": train(load(folder), samples),
        "lora": train(adapted, samples),
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    samples = make_samples()
    write_lines(FOLDER / "samples.jsonl", samples)
    lines = [f"{key}: {json.dumps(value)}\n" for key, value in SETTINGS.items()]
    (FOLDER / "run.yaml").write_text("".join(lines))
    (FOLDER / "prompt.txt").write_text(PROMPT)
    for name, (dtype, config) in MODELS.items():
        make_model(name, dtype, config, samples)


if __name__ == "__main__":
    main()
