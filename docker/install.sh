#!/bin/sh
# The image's build steps, which the tests run too. From the project's root:
#   install.sh system cpu|cuda
#   install.sh packages cpu|cuda [UV OPTIONS]
#   install.sh kernels cpu|cuda
#   install.sh evalray cpu|cuda
set -eu

step=$1 variant=$2
shift 2
case $variant in
    cpu) pins=constraints.txt extras="" compiler="" ;;
    # Triton and vLLM compile kernels when a model starts.
    cuda) pins=docker/constraints-cuda.txt extras="--extra vllm" compiler=g++ ;;
    *) echo "The variant is cpu or cuda, not '$variant'." >&2; exit 2 ;;
esac

install() { python -m uv pip install --python "$(command -v python)" --constraint "$pins" "$@"; }

case $step in
    system)
        apt-get update
        # KubeRay's probes call wget. `ray up` and its autoscaler need the other three.
        apt-get install --yes --no-install-recommends wget openssh-client procps rsync $compiler
        rm -rf /var/lib/apt/lists/*
        useradd --uid 1000 --user-group --create-home --shell /bin/bash ray
        mkdir /data /home/ray/.ray
        # Without this file in its home, Ray's dashboard probes cloud metadata addresses.
        echo '{}' > /home/ray/ray_bootstrap_config.yaml
        chown -R ray:ray /data /home/ray
        ;;
    packages)
        python -m pip install --quiet --disable-pip-version-check uv==0.13.15
        # The usual build of torch brings gigabytes of CUDA libraries.
        if [ "$variant" = cpu ] && ! python -m pip show --quiet torch 2>/dev/null; then
            install --torch-backend cpu torch "$@"
        fi
        # shellcheck disable=SC2086 # several words
        install --requirement pyproject.toml --extra all --extra aws $extras "$@"
        ;;
    kernels)
        [ "$variant" = cuda ] || exit 0
        # What `vllm download-kernels` runs. That command itself does not start without a GPU.
        python -m flashinfer download-kernels
        # Other kernels are compiled at first use. FlashInfer and DeepGEMM look for nvcc in
        # /usr/local/cuda, and link by names that NVIDIA's Python packages lack.
        toolkit=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/nvidia/cu13
        ln -s "$toolkit" /usr/local/cuda
        ln -s lib "$toolkit/lib64"
        for library in "$toolkit"/lib/*.so.*; do ln -sf "$library" "${library%.so.*}.so"; done
        /usr/local/cuda/bin/nvcc --version
        ;;
    evalray)
        install --no-deps .
        python -m uv pip check --python "$(command -v python)"
        ;;
    *) echo "There is no step '$step'." >&2; exit 2 ;;
esac
