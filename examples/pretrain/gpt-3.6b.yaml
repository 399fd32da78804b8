# The 3.6B run of Rajgopal and Solmsdorf on SuperMUC-NG Phase 2 (arXiv 2605.07726), on 8 ranks.
# The model and the layout are theirs; the optimiser follows GPT-3. It has never run at this size.
#   srun -n 8 firn train examples/pretrain/gpt-3.6b.yaml --dataset_name YOUR_CORPUS.idx
# The corpus is Megatron's, with GPT-2's vocabulary. `firn plan` works without it.
objective: pretrain
model_name_or_path: examples/pretrain/gpt-3.6b
from_scratch: true
max_length: 2048
num_train_epochs: 1

tensor_parallel: 1
pipeline_parallel: 1
zero_stage: 2
per_device_train_batch_size: 8
gradient_accumulation_steps: 1
bf16: true
gradient_checkpointing: true

learning_rate: 1.6e-4
lr_scheduler_type: cosine
warmup_ratio: 0.01
adam_beta2: 0.95
weight_decay: 0.1

output_dir: runs/gpt-3.6b
save_total_limit: 2
