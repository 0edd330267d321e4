"""The steps between a TAM block's matrix products, in plain PyTorch.

Tokens are [S, M, C]: S streams of M tokens. Under autocast, the residual `tokens` and the biases are fp32,
and whatever a matrix product reads or writes has 16 bits.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-5  # of the layer norms, whose weights and biases are folded into the layers after them


def layer_norm(tokens: Tensor, dtype: torch.dtype) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:], eps=EPS).to(dtype)


def add_norm(update: Tensor, bias: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    tokens = _add(update, bias, tokens)
    return tokens, layer_norm(tokens, update.dtype)


def merge_streams(
    update: Tensor, bias: Tensor, tokens: Tensor, trend: Tensor, lateral: Tensor, lateral_bias: Tensor
) -> tuple[Tensor, Tensor]:
    h, s = _add(update, bias, tokens)
    tokens = torch.stack(
        [(h + F.linear((trend + s).to(lateral.dtype), lateral, lateral_bias.to(lateral.dtype))) / 2, h]
    )
    return tokens, layer_norm(tokens, update.dtype)


def bias_gelu(hidden: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(hidden + bias[:, None].to(hidden.dtype))


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.bmm(left, right) if bias is None else torch.baddbmm(bias, left, right)


def _add(update: Tensor, bias: Tensor, tokens: Tensor) -> Tensor:
    return tokens + update + bias[:, None].to(tokens.dtype)
