# One image for Ray's head and workers. From the project's folder:  docker build -f infra/Dockerfile -t tiger-gan .
# torch's wheels bring CUDA, so the node needs only NVIDIA's driver.
FROM python:3.14-slim

# Triton and torch.compile need a compiler; KubeRay's probes use wget; the fonts are for captions in grids.
# Without libibverbs and its providers, NCCL leaves InfiniBand and RoCE for TCP, and does not say so.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget libibverbs1 ibverbs-providers ibverbs-utils \
    fonts-noto-core fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/*

# GKE mounts the driver under /usr/local/nvidia. NVIDIA's container toolkit mounts the parts that are named here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV PATH=$PATH:/usr/local/nvidia/bin
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

WORKDIR /opt/tiger-gan
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .

RUN useradd --create-home --uid 1000 tiger
USER 1000
# Without this file, Ray's head asks the cloud metadata addresses who hosts it.
RUN echo 'provider: {type: local}' >/home/tiger/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0
