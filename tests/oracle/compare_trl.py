"""Trains SmolLM2 with LoRA for 50 steps in firn and in TRL, on the same batches.

Both start from one adapter. TRL computes in float32, and firn in float32 and in bf16.
"""

import ast
import sysconfig
import tempfile
from pathlib import Path

import datasets
import peft
import transformers
import trl
from common import firn, read_lines, write_lines
from make_models import load, mean_loss

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = {
    "max_steps": 50,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 2e-4,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 3,
    "logging_steps": 1,
    "max_length": 256,
    "shuffle_dataset": False,
    "assistant_only_loss": True,
    "save_strategy": "no",
}


def docstring_chats():
    """Real text that every machine has: what Python's own functions do."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.parse(path.read_bytes()).body:
            answer = ast.get_docstring(node) if isinstance(node, ast.FunctionDef) else None
            if answer and 60 < len(answer) < 400:
                question = {"role": "user", "content": f"What does {path.stem}.{node.name} do?"}
                yield {"messages": [question, {"role": "assistant", "content": answer}]}


def train_with_trl(folder, chats):
    model = peft.PeftModel.from_pretrained(load(MODEL), folder / "start", is_trainable=True)
    arguments = trl.SFTConfig(
        folder / "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        train_sampling_strategy="sequential",
        disable_tqdm=True,
        **SHARED,
    )
    trainer = trl.SFTTrainer(model, arguments, train_dataset=datasets.Dataset.from_list(chats))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    samples = [{key: row[key] for key in ("input_ids", "labels")} for row in trainer.train_dataset]
    return [line["loss"] for line in trainer.state.log_history if "loss" in line], samples


def compare(folder):
    chats = list(docstring_chats())[:220]
    write_lines(folder / "held_out.jsonl", chats[200:])
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    peft.get_peft_model(load(MODEL), adapter).save_pretrained(folder / "start")
    wanted, samples = train_with_trl(folder, chats[:200])
    write_lines(folder / "train.jsonl", samples)
    common = {"model_name_or_path": MODEL, "cache_dir": folder}
    held_out = firn("data", dataset_name=folder / "held_out.jsonl", dump=True, **common)
    for bf16 in (False, True):
        result = folder / f"firn-{bf16}"
        (run,) = firn(
            "train",
            adapter_name_or_path=folder / "start",
            dataset_name=folder / "train.jsonl",
            eval_dataset_name=folder / "held_out.jsonl",
            output_dir=result,
            bf16=bf16,
            **common,
            **SHARED,
        )
        losses = [line["loss"] for line in read_lines(result / "metrics.jsonl")]
        worst = max(abs(got / loss - 1) for got, loss in zip(losses, wanted, strict=True))
        loaded = mean_loss(
            peft.AutoPeftModelForCausalLM.from_pretrained(result, dtype="float32"), held_out
        ).item()
        print(f"bf16 {bf16}: loss {losses[0]:.4f} to {losses[-1]:.4f}, within {worst:.4%} of TRL;")
        print(f"  held-out loss {run['eval_loss']:.6f} in firn and {loaded:.6f} in PEFT")
        assert worst < 0.02 and abs(run["eval_loss"] / loaded - 1) < (0.02 if bf16 else 1e-4)
        assert transformers.AutoTokenizer.from_pretrained(result).chat_template


with tempfile.TemporaryDirectory() as name:
    compare(Path(name))
