FROM python:3.14.8-slim-bookworm

# torch.compile builds Triton's launchers with gcc and CPU kernels with g++. KubeRay's probes call wget.
# NCCL needs libibverbs and its providers for RDMA, and without them falls back to TCP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# No virtual environment: KubeRay may start a login shell, which resets PATH.
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/app/constraints.txt
WORKDIR /app
COPY constraints.txt ./
# The default torch brings CUDA 13, which needs NVIDIA's driver 580 or later on the nodes.
# For CUDA 12 and driver 525 or later: --index-url=https://download.pytorch.org/whl/cu126
# For a CPU: --index-url=https://download.pytorch.org/whl/cpu
ARG TORCH_PIP_OPTIONS=
RUN pip install $TORCH_PIP_OPTIONS --no-deps torch && pip install torch

# Dependencies have a layer of their own, so that a change of code rebuilds in seconds.
COPY pyproject.toml README.md ./
RUN python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*p['dependencies'], *p['optional-dependencies']['fp8'], sep='\n')" \
    | pip install --requirement /dev/stdin
COPY forge_ray forge_ray
RUN pip install --no-deps . && rm -rf build forge_ray forge_ray.egg-info
# The head starts here, so `ray job submit jobs/llama_1b.py` finds its file.
COPY --chmod=755 jobs jobs

# Where GKE mounts the driver. Other platforms add it to the usual folders.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# torch names its compile cache after the user, so the id needs a name.
RUN useradd --create-home --uid 1000 forge
USER 1000
