# The custom container for Inference Endpoints, which mounts the model's repository at /repository.
# torch brings its own CUDA libraries, so the base needs none.
FROM python:3.11-slim

# Kernels are built when the model loads: ours for a CPU, and Triton's, by gcc, and torch.compile's by g++.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc g++ && rm -rf /var/lib/apt/lists/*

# The large dependencies have a layer of their own, which a change to the code leaves alone.
# This torch is built for CUDA 12.8, as in the platform's own guide to containers. From 2.11 on, PyPI's is
# built for CUDA 13, which finds no GPU under a driver older than 580. Image processors need torchvision.
ARG TORCH=torch==2.9.1
COPY requirements.txt /src/
# transformers runs the recurrent layers of hybrid models on flash-linear-attention's Triton kernels if it is
# there, and else on slow reference code. Its extra holds torch and Triton to the versions that it needs.
RUN pip install --no-cache-dir "$TORCH" torchvision "flash-linear-attention[cuda]>=0.6.2,<0.7" -r /src/requirements.txt
COPY pyproject.toml README.md LICENSE /src/
COPY endpoint /src/endpoint
RUN pip install --no-cache-dir /src && rm -rf /src

RUN useradd --create-home --uid 1000 endpoint
USER 1000
WORKDIR /home/endpoint
ENV HOME=/home/endpoint PYTHONUNBUFFERED=1 NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Google's Kubernetes mounts the driver here and sets no path to it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin
# Those kernels and any downloads go here, so one volume keeps them all between starts.
ENV XDG_CACHE_HOME=/home/endpoint/.cache
ENV TORCHINDUCTOR_CACHE_DIR=/home/endpoint/.cache/inductor TRITON_CACHE_DIR=/home/endpoint/.cache/triton
RUN mkdir /home/endpoint/.cache

EXPOSE 8080
HEALTHCHECK --start-period=10m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/health')"]
ENTRYPOINT ["endpoint", "serve", "--model", "/repository", "--host", "0.0.0.0", "--port", "8080"]
