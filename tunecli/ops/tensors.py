"""PyTorch's tensors as NumPy's arrays and back, for a process that may not have PyTorch."""

import sys
from typing import Any

import numpy as np

from tunecli.ops.task import Array, numpy_type


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_array(tensor: Any) -> Array:
    """With the tensor's strides. It goes by way of integers, as NumPy has no bfloat16."""
    import torch

    tensor = tensor.detach().cpu().resolve_conj()
    if tensor.is_complex():
        return np.asarray(tensor.numpy())
    words = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return np.asarray(words.numpy()).view(numpy_type(str(tensor.dtype).removeprefix("torch.")))


def tensor_over(raw: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    """A tensor that shares the memory of a tensor of bytes."""
    import torch

    return raw.view(getattr(torch, dtype)).reshape(shape)
