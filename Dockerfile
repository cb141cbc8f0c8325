# For CUDA:  docker build -t disagg .
# For a CPU: docker build -t disagg --build-arg TORCH_INDEX=<PyTorch's index of CPU wheels> --build-arg EXTRAS= .
# torch's wheels bring the CUDA libraries, and the container runtime brings the driver.
ARG BASE=python:3.12-slim
FROM ${BASE}

# Triton compiles a launcher for each kernel at run time, against Python's headers, which the base image has.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home disagg \
    && install --directory --owner disagg /cache

# The releases that the GPU kernels were measured with: this torch has Triton 3.6.
ARG TORCH=torch==2.11.*
ARG TORCH_INDEX=
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$TORCH"

ARG EXTRAS=[nixl]
COPY pyproject.toml README.md LICENSE /source/
COPY disagg /source/disagg
RUN pip install --no-cache-dir "/source$EXTRAS"

ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
ENTRYPOINT ["disagg"]
