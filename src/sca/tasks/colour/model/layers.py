"""The model's modules. Each holds its rows of the weights, and exposes them under TransformerLens's names.

The named weights are views: writing to one, under `torch.no_grad()`, modifies the model.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class Layer(nn.Module):
    """Applies one sublayer function to its input, with its own rows of the weights and its gain."""

    def __init__(self, function: Callable[..., Tensor], weight: Tensor, gain: Tensor | None = None) -> None:
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(weight)
        self.gain = None if gain is None else nn.Parameter(gain)

    def forward(self, x: Tensor, *extra: Any) -> Tensor:
        parameters = (self.weight,) if self.gain is None else (self.weight, self.gain)
        return self.function(x, *parameters, *extra)


class Attention(Layer):
    """`weight` is the rows of W_Q, W_K, W_V and W_O, head by head."""

    def __init__(self, function: Callable[..., Tensor], weight: Tensor, gain: Tensor, head_width: int) -> None:
        super().__init__(function, weight, gain)
        self.head_width = head_width

    def _get_projection(self, index: int) -> Tensor:
        """Return matrix `index` of the four, as [head, head width, D]."""
        row_count = self.weight.shape[-2] // 4
        return self.weight.narrow(-2, index * row_count, row_count).unflatten(-2, (-1, self.head_width))

    W_Q = property(lambda self: self._get_projection(0).mT, doc="[head, D, head width]")
    W_K = property(lambda self: self._get_projection(1).mT, doc="[head, D, head width]")
    W_V = property(lambda self: self._get_projection(2).mT, doc="[head, D, head width]")
    W_O = property(lambda self: self._get_projection(3), doc="[head, head width, D]")
    s_qk = property(lambda self: self.gain, doc="Multiplies the cosine of a query and a key.")


class Mlp(Layer):
    """`weight` is the rows of W_in and W_out."""

    def _get_projection(self, index: int) -> Tensor:
        """Return matrix `index` of the two, as [MLP width, D]."""
        row_count = self.weight.shape[-2] // 2
        return self.weight.narrow(-2, index * row_count, row_count)

    W_in = property(lambda self: self._get_projection(0).mT, doc="[D, MLP width]")
    W_out = property(lambda self: self._get_projection(1), doc="[MLP width, D]")
    s_u = property(lambda self: self.gain, doc="Multiplies the input of the GELU.")


class Block(nn.Module):
    """Attention and then the MLP. Its output is a slice."""

    def __init__(self, attention: Attention, mlp: Mlp) -> None:
        super().__init__()
        self.attention = attention
        self.mlp = mlp

    attn = property(lambda self: self.attention, doc="TransformerLens's name for `attention`.")

    def forward(self, h: Tensor, attention_context: Any) -> Tensor:
        out: Tensor = self.mlp(self.attention(h, attention_context))
        return out
