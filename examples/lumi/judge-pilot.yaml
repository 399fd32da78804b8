# A short trial of judge.yaml over a 4-bit base, which every GPU can hold whole.
# firn has never run it at this size. Add the judge's records as dataset_name.
model_name_or_path: Qwen/Qwen3.6-35B-A3B
load_in_4bit: true
eval_fraction: 0.005
max_length: 4096

use_peft: true
lora_r: 64
lora_alpha: 128
lora_target_modules: all-linear  # not the routed experts

learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_ratio: 0.03
max_steps: 100
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
zero_stage: 2

site: lumi-g
nodes: 1
time_limit: 4h
output_dir: runs/judge-pilot
