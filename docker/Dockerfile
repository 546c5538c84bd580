# From the project's root:
#   docker build -f docker/Dockerfile -t evalray:0.1.0-cpu .
#   docker build -f docker/Dockerfile -t evalray:0.1.0-cuda --build-arg VARIANT=cuda .
# The CUDA libraries come as Python packages, so both share one base.
FROM python:3.11.14-slim-bookworm

ARG VARIANT=cpu
ARG PIP_NO_CACHE_DIR=1
ARG UV_NO_CACHE=1
ARG UV_COMPILE_BYTECODE=1

WORKDIR /opt/evalray
COPY docker/install.sh docker/
RUN docker/install.sh system "$VARIANT"

# Into the system's Python: KubeRay and `ray up` may use login shells, which reset PATH.
COPY pyproject.toml constraints.txt ./
COPY docker/constraints-cuda.txt docker/
RUN docker/install.sh packages "$VARIANT" && docker/install.sh kernels "$VARIANT"

COPY README.md LICENSE ./
COPY evalray evalray/
RUN docker/install.sh evalray "$VARIANT"

# Ray reports even that its statistics are off, so that report is kept in the container.
# Compiled kernels go on the volume, so that a new worker does not compile them again.
# Some Kubernetes services mount the NVIDIA driver under /usr/local/nvidia.
ENV HOME=/home/ray \
    EVALRAY_OUTPUT_ROOT=/data \
    HF_HOME=/data/huggingface \
    VLLM_CACHE_ROOT=/data/kernels/vllm \
    TRITON_CACHE_DIR=/data/kernels/triton \
    FLASHINFER_WORKSPACE_BASE=/data/kernels/flashinfer \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 \
    VLLM_NO_USAGE_STATS=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LIBRARY_PATH=/usr/local/nvidia/lib64 \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# A number, which Kubernetes can tell from root. No ENTRYPOINT: KubeRay and `ray up` run a shell.
USER 1000:1000
WORKDIR /home/ray
CMD ["evalray", "--help"]
