"""Which floating-point type a model computes in."""


def choose_dtype(asked: str, checkpoint_dtype: str, device: str) -> str:
    """`auto` keeps the checkpoint's precision, unless the hardware would only emulate it."""
    if asked != "auto":
        return asked
    if checkpoint_dtype == "bfloat16" and has_bfloat16(device):
        return "bfloat16"
    # Never float16 in place of bfloat16: its small range overflows in models not trained for it.
    return "float16" if checkpoint_dtype == "float16" and device == "cuda" else "float32"


def has_bfloat16(device: str) -> bool:
    import torch

    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
