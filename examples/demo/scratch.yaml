# The same chats without a download: a small model from random weights, with bytes for tokens.
model_name_or_path: examples/demo/tiny-llama
from_scratch: true
dataset_name: examples/demo/glacier_guide.jsonl
learning_rate: 3.0e-3
warmup_steps: 20
max_steps: 500
logging_steps: 50
output_dir: runs/demo
