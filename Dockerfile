# docker build -t chatflow .                             for NVIDIA GPUs
# docker build -t chatflow:vllm --target vllm .          for NVIDIA GPUs, with vLLM
# docker build -t chatflow:cpu --build-arg DEVICE=cpu .  for CPUs

# PyTorch's wheels bring the CUDA libraries and NCCL, and Triton with its own GPU compiler: no toolkit is needed.
FROM python:3.11-slim-bookworm AS base

# Triton builds its launcher with a C compiler. NCCL loads libibverbs and its drivers for InfiniBand and RoCE.
# The sandbox runs on bubblewrap; docs/clusters.md has the options that a container then needs.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap g++ ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 chatflow

ARG DEVICE=cuda
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /opt/chatflow

# No virtual environment: KubeRay may start Ray in a login shell, which resets PATH.
COPY constraints.txt ./
# hadolint ignore=DL3013
RUN case "$DEVICE" in \
        cuda) pip install --constraint constraints.txt torch ;; \
        cpu) pip install --constraint constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch ;; \
        *) echo "DEVICE must be cuda or cpu, but is $DEVICE" >&2; exit 2 ;; \
    esac

COPY pyproject.toml README.md LICENSE ./
COPY configs configs
COPY chatflow chatflow
RUN pip install --constraint constraints.txt ".[datasets,lora,math,mcp,mlflow,tensorboard,wandb]" \
    && pip check \
    && rm -rf build chatflow.egg-info

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1 \
    RAY_USAGE_STATS_ENABLED=0
# By number, so that Kubernetes can verify runAsNonRoot.
USER 1000
WORKDIR /home/chatflow
CMD ["chatflow", "--help"]

# vLLM has an environment of its own, because it needs an older transformers than chatflow is tested with.
FROM base AS vllm
ARG VLLM_VERSION=0.32.0
USER root
RUN python -m venv /opt/vllm && /opt/vllm/bin/pip install "vllm==$VLLM_VERSION"
ENV CHATFLOW_VLLM_PYTHON=/opt/vllm/bin/python
USER 1000

# The last stage is what a build without --target gives.
FROM base
