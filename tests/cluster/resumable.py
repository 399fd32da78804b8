"""An ordinary transformers script that resumes where it finds a checkpoint."""

import argparse
import time

from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Slow(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        time.sleep(0.1)


parser = argparse.ArgumentParser()
parser.add_argument("--output_dir")
folder = parser.parse_args().output_dir
checkpoint = get_last_checkpoint(folder)
if checkpoint:
    print("resumes from", checkpoint)
Trainer(
    AutoModelForCausalLM.from_pretrained("tests/fixtures/models/llama"),
    TrainingArguments(folder, logging_steps=10, max_steps=80, save_steps=10, use_cpu=True),
    train_dataset=[{"input_ids": [1, 2, 3, n], "labels": [1, 2, 3, n]} for n in range(32)],
    callbacks=[Slow()],
).train(resume_from_checkpoint=checkpoint)
