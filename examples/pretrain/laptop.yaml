# A small GPT that learns bytes from this manual. Give it your own text or FASTA with
# --dataset_name. On two ranks:
#   mpirun -n 2 firn train examples/pretrain/laptop.yaml
objective: pretrain
model_name_or_path: examples/pretrain/laptop
from_scratch: true
dataset_name: docs/*.md
sample_by: paragraph
eval_fraction: 0.05
max_length: 256

per_device_train_batch_size: 8
max_steps: 600
learning_rate: 2e-3
lr_scheduler_type: cosine
warmup_ratio: 0.05
adam_beta2: 0.95
weight_decay: 0.1

output_dir: runs/laptop
logging_steps: 50
