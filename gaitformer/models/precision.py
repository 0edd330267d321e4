import torch
from torch import Tensor


def compute_dtype(weight: Tensor) -> torch.dtype:
    """What a layer with this weight computes in: autocast's dtype where that applies, else its own."""
    cast = torch.is_autocast_enabled(weight.device.type) and weight.dtype != torch.float64
    return torch.get_autocast_dtype(weight.device.type) if cast else weight.dtype
