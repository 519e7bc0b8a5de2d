"""The arithmetic that the layers run on: C for a CPU, and Triton for a GPU. It knows nothing of models."""
