"""Small random models of several families."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_SETTINGS = {
    "llama": {},
    "phi3": {"pad_token_id": 0},
    "gemma": {"head_dim": 32},
    "gpt_neox": {},
    "granitemoe": _EXPERTS | {"tie_word_embeddings": True},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2, "head_dim": 32},
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS | {"head_dim": 32, "intermediate_size": 128},  # square, as the real one is
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 96,
    },
}


def small_model(family):
    sizes = {
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **sizes | _SETTINGS[family])
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model
