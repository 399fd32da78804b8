# DPO trains the student's adapter further. The eight pairs are model-written.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
adapter_name_or_path: ./runs/campaign/student
objective: dpo
dataset_name: examples/campaign/pairs.jsonl
learning_rate: 1e-4
per_device_train_batch_size: 4
num_train_epochs: 3
logging_steps: 1
output_dir: runs/campaign/student-dpo
