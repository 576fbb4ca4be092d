# For x86-64 and aarch64. PyTorch's wheels bring CUDA and NCCL, and the host brings the driver.
#   docker buildx build --platform linux/amd64,linux/arm64 --tag everstep .
ARG PYTHON=python:3.15-slim-bookworm

FROM ${PYTHON} AS base
# torch.compile needs g++ at run time, and pip needs it for a dependency that has no wheel.
# NCCL loads libibverbs and the adapter's provider at run time, and falls back to TCP without them.
RUN apt-get update && \
    apt-get install --yes --no-install-recommends g++ ibverbs-providers libibverbs1 && \
    rm -rf /var/lib/apt/lists/*

FROM base AS build
COPY . /source
RUN python -m venv /opt/everstep && \
    /opt/everstep/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[s3]'

FROM base
COPY --from=build /opt/everstep /opt/everstep
# Some clusters mount the driver's libraries in /usr/local/nvidia.
ENV PATH=/opt/everstep/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["everstep", "--help"]
