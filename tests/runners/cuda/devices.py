"""These tests run on a GPU where there is one, and under Triton's interpreter where there is none."""

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
# The interpreter's bfloat16 is wrong.
HALF_TYPES = [
    torch.float16,
    *([torch.bfloat16] if ON_GPU and torch.cuda.get_device_capability()[0] >= 8 else []),
]
# Small passes, since the interpreter runs each program of a kernel in Python.
ON = {"device": str(DEVICE), "triton": "on", "dtype": "float32", "compile": "off", "max_time": 600}
ON |= {"prefill_chunk": 12, "max_batch_size": 4, "cache_tokens": 120}
