"""What the official vLLM wheel needs to run on a CPU."""

from pathlib import Path

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    # Empty, so that vLLM accepts Triton without a driver.
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # Workers in other processes import the stand-ins by name.
    "PYTHONPATH": str(Path(__file__).parents[2]),
}

ENGINE_ARGS = {
    "worker_cls": "tests.vllm_support.worker.Worker",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 2**25,
    "block_size": 32,
}

# On a GPU nothing is replaced; these only make an engine small and quick to start.
GPU_ENGINE_ARGS = {
    key: ENGINE_ARGS[key] for key in ("enforce_eager", "kv_cache_memory_bytes", "block_size")
}
