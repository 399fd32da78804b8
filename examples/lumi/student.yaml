# The student of P. Horn's campaign on LUMI-G (github.com/h3rb3rn/moe-sovereign). The models, the
# learning rate and the length are the campaign's. firn has never run it at this size.
# Add your chats as dataset_name.
model_name_or_path: Qwen/Qwen3.5-4B
teacher_model_name_or_path: Qwen/Qwen3.5-35B-A3B
eval_fraction: 0.005
max_length: 4096

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear

learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 1
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
zero_stage: 3  # the teacher doesn't fit one GPU

site: lumi-g
nodes: 1
time_limit: 38h
output_dir: runs/student
