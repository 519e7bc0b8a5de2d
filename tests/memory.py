"""How much memory the tensors of this process hold."""

import gc

import torch


def tensor_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    # Earlier tests of torch.compile leave symbolic tensors, which hold no data and have no size.
    return sum(each.nbytes for each in tensors if not each._has_symbolic_sizes_strides)
