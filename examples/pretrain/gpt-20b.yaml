# The 20B run of Rajgopal and Solmsdorf on SuperMUC-NG Phase 2 (arXiv 2605.07726), on 32 ranks.
# The model and the layout are theirs; the optimiser follows GPT-3. It has never run at this size.
#   srun -n 32 firn train examples/pretrain/gpt-20b.yaml --dataset_name YOUR_CORPUS.idx
# The corpus is Megatron's, with GPT-2's vocabulary. `firn plan` works without it.
objective: pretrain
model_name_or_path: examples/pretrain/gpt-20b
from_scratch: true
max_length: 2048
num_train_epochs: 1

tensor_parallel: 8
pipeline_parallel: 4
zero_stage: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
bf16: true
gradient_checkpointing: true

learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_ratio: 0.01
adam_beta2: 0.95
weight_decay: 0.1

output_dir: runs/gpt-20b
save_total_limit: 2
