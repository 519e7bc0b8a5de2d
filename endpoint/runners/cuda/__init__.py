"""The runner for NVIDIA GPUs: Triton kernels over a flat batch, replayed as CUDA graphs."""
