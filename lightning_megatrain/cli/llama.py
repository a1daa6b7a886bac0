"""A Llama-shaped model with random weights, so that the benchmark needs neither Transformers nor a download."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HEAD = 64


@dataclass(frozen=True)
class Shape:
    width: int
    depth: int
    vocabulary: int

    @classmethod
    def of(cls, parameters: int) -> "Shape":
        """Llama's proportions: about 128 of width to each layer, and embeddings that are a small part."""
        width = max(_HEAD, round((parameters * 128 / 12) ** (1 / 3) / _HEAD) * _HEAD)
        while True:
            vocabulary = min(32_000, 4 * width)
            depth = round((parameters - 2 * vocabulary * width) / (4 * width**2 + 3 * width * _inner(width)))
            if depth >= 8 or width == _HEAD:
                return cls(width, max(depth, 1), vocabulary)
            width -= _HEAD


def _inner(width: int) -> int:
    return round(width * 8 / 3 / _HEAD) * _HEAD


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, _inner(width), bias=False) for _ in range(2))
        self.down = nn.Linear(_inner(width), width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).unflatten(-1, (-1, _HEAD)).transpose(1, 2) for project in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(
            _rotate(query, cos, sin), _rotate(key, cos, sin), value, is_causal=True
        )
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(shape.width) for _ in range(shape.depth))
        self.norm, self.head = nn.RMSNorm(shape.width), nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        frequencies = 10_000 ** -(torch.arange(0, _HEAD, 2, device=tokens.device).float() / _HEAD)
        angles = torch.arange(tokens.shape[1] - 1, device=tokens.device)[:, None] * frequencies
        x, cos, sin = self.embedding(tokens[:, :-1]), angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), tokens[:, 1:].flatten())
