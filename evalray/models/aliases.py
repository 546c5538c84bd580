"""Short names for models: those of CoTaEval (Wei et al., 2024), and then CleanSlate's."""

_UNLEARNED = ("GA_1.5e-6_1", "GD_3e-6_1", "KL_2e-6_1", "PO_5e-5_4")

MODEL_ALIASES = {
    "llama2-7b-hf": "meta-llama/Llama-2-7b-hf",
    "llama2-7b-chat-hf": "meta-llama/Llama-2-7b-chat-hf",
    "llama2-13b-chat-hf": "meta-llama/Llama-2-13b-chat-hf",
    "llama2-70b-chat-hf": "meta-llama/Llama-2-70b-chat-hf",
    "llama3-8b-chat-hf": "meta-llama/Meta-Llama-3-8B-Instruct",
    "llama2-7b-chat-hf_newsqa": "swj0419/llama2-7b_chat_newsqa",
    **{f"llama2-7b_chat_newsqa_{x}": f"boyiwei/llama2-7b_chat_newsqa_{x}" for x in _UNLEARNED},
    "llama-8b": "meta-llama/Llama-3.1-8B",
    "qwen-8b": "Qwen/Qwen3-8B",
    "qwen-8b-base": "Qwen/Qwen3-8B-Base",
    "olmo-7b": "allenai/Olmo-3-1025-7B",
    "olmo-32b": "allenai/Olmo-3-1125-32B",
    "gemma-12b": "google/gemma-3-12b-pt",
}
