"""Dropout as a factor. PyTorch draws it, so a seed gives eager's results."""

import torch
from torch import Tensor
from torch.nn import functional as F


def ones_for(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Like a layer's result in eager. On a GPU the draw depends on shape, strides and dtype."""
    return x.new_ones((*x.shape[:-1], width), dtype=dtype)


def mask_of(ones: Tensor, p: float, inplace: bool, dtype: torch.dtype) -> Tensor:
    """In place, PyTorch draws in another way."""
    mask = F.dropout(ones.clone() if inplace else ones, p, True, inplace)
    return mask if mask.dtype == dtype else mask.to(dtype)
