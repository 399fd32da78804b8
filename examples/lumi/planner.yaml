# The planner of P. Horn's campaign on LUMI-G (github.com/h3rb3rn/moe-sovereign): LoRA on 259,829 chats.
# firn has never run it at this size. Add your chats as dataset_name.
model_name_or_path: Qwen/Qwen3-8B
eval_fraction: 0.005
max_length: 4096

use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.05
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 3
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
zero_stage: 2

site: lumi-g
nodes: 1
time_limit: 38h
output_dir: runs/planner
