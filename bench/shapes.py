"""The models that the benchmarks train, as configs."""

from typing import Any

SHAPES: dict[str, dict[str, Any]] = {
    "smollm2-135m": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    # These two are made up, to stand for the large sparse and hybrid models.
    "qwen3-moe-300m": {
        "model_type": "qwen3_moe",
        "vocab_size": 32768,
        "hidden_size": 512,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "num_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
        "tie_word_embeddings": True,
    },
    "qwen3.5-200m": {
        "model_type": "qwen3_5_text",
        "vocab_size": 32768,
        "hidden_size": 768,
        "intermediate_size": 2816,
        "num_hidden_layers": 16,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 12,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "tie_word_embeddings": True,
    },
}
EXPERT_STACKS = ["experts.gate_up_proj", "experts.down_proj"]
LORA_RANK = 16
LORA_ALPHA = 32
LEARNING_RATE = 2e-4
