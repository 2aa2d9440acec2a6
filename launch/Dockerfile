# One image for each kind of node. From the root of the checkout:
#   docker build -f launch/Dockerfile --build-arg NODE=head|gpu|tpu .
FROM python:3.11.13-slim-bookworm

# KubeRay's health probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv==0.13.15 \
    && useradd --create-home --uid 1000 opdiff

COPY pyproject.toml README.md /src/
COPY opdiff /src/opdiff
COPY launch /src/launch
ARG NODE
RUN OPDIFF_PYTHON=/usr/local/bin/python UV_NO_CACHE=1 /src/launch/install.sh "$NODE" /opt/opdiff

# GKE mounts the GPU's driver at /usr/local/nvidia.
ENV PATH=/opt/opdiff/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/opdiff
