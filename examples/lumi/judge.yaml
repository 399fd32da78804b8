# The judge of P. Horn's campaign on LUMI-G (github.com/h3rb3rn/moe-sovereign). The model, the
# adapter's size and ZeRO-3 are the campaign's. firn has never run it at this size.
# Add the records that roles.yaml makes as dataset_name.
model_name_or_path: Qwen/Qwen3.6-35B-A3B
eval_fraction: 0.005
max_length: 4096

use_peft: true
lora_r: 64
lora_alpha: 128
lora_target_modules: all-linear  # not the routed experts

learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 1
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
zero_stage: 3

site: lumi-g
nodes: 1
time_limit: 38h
output_dir: runs/judge
