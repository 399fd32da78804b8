# Teaches SmolLM2 to answer like a glacier guide. The 32 chats are model-written.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/demo/glacier_guide.jsonl
use_peft: true
lora_target_modules: all-linear
learning_rate: 1.0e-3
per_device_train_batch_size: 4
num_train_epochs: 5
output_dir: runs/demo
