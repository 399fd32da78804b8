# DPO from the result of student.yaml, at the learning rate of P. Horn's campaign.
# firn has never run it at this size. Add your preference pairs as dataset_name.
model_name_or_path: Qwen/Qwen3.5-4B
adapter_name_or_path: ./runs/student
objective: dpo
beta: 0.1
eval_fraction: 0.005
max_length: 4096

learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_ratio: 0.03
num_train_epochs: 1
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
zero_stage: 2

site: lumi-g
nodes: 1
time_limit: 38h
output_dir: runs/student-dpo
