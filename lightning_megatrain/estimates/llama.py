"""A Llama-shaped model with random weights, for the benchmark and for a plan that knows only a size."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_HEAD = 64


@dataclass(frozen=True)
class Shape:
    width: int
    depth: int
    vocabulary: int
    inner: int
    head: int = _HEAD
    queries_per_key: int = 1

    @classmethod
    def of(cls, parameters: int) -> "Shape":
        """Llama's proportions: about 128 of width to each layer, and embeddings that are a small part."""
        width = max(_HEAD, round((parameters * 128 / 12) ** (1 / 3) / _HEAD) * _HEAD)
        while True:
            vocabulary = min(32_000, 4 * width)
            depth = round((parameters - 2 * vocabulary * width) / (4 * width**2 + 3 * width * _inner(width)))
            if depth >= 8 or width == _HEAD:
                return cls(width, max(depth, 1), vocabulary, _inner(width))
            width -= _HEAD

    @classmethod
    def closest(cls, parameters: int) -> "Shape":
        """The same, with the feed-forward's width taking up what whole layers leave over."""
        shape = cls.of(parameters)
        change = round((parameters - shape.parameters()) / (3 * shape.depth * shape.width))
        unit = 32 if shape.width >= 1024 else 1  # As in real models, and as 8-bit products need.
        return replace(shape, inner=max(round((shape.inner + change) / unit) * unit, 1))

    def parameters(self) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in Llama(self).parameters())


NAMED_SHAPES = {"llama3-8b": Shape(4096, 32, 128_256, 14_336, head=128, queries_per_key=4)}


def _inner(width: int) -> int:
    return round(width * 8 / 3 / _HEAD) * _HEAD


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self._head, self._grouped = shape.width, shape.head, shape.queries_per_key > 1
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        widths = (width, width // shape.queries_per_key, width // shape.queries_per_key, width)
        self.query, self.key, self.value, self.output = (nn.Linear(width, out, bias=False) for out in widths)
        self.gate, self.up = (nn.Linear(width, shape.inner, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.inner, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).unflatten(-1, (-1, self._head)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(
            _rotate(query, cos, sin), _rotate(key, cos, sin), value, is_causal=True, enable_gqa=self._grouped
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
        self.shape = shape
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.depth))
        self.norm, self.head = nn.RMSNorm(shape.width), nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        head = self.shape.head
        frequencies = 10_000 ** -(torch.arange(0, head, 2, device=tokens.device).float() / head)
        angles = torch.arange(tokens.shape[1] - 1, device=tokens.device)[:, None] * frequencies
        x, cos, sin = self.embedding(tokens[:, :-1]), angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), tokens[:, 1:].flatten())


def empty_llama(shape: Shape) -> Llama:
    """Its weights take no RAM until they are written."""
    with torch.device("meta"):
        model = Llama(shape)
    return model.to_empty(device="cpu")


def seeded_llama(shape: Shape) -> Llama:
    """The same weights in every process. They are exact in bf16, as DeepSpeed makes its master from a 16-bit copy."""
    model = empty_llama(shape)

    def fill(seed: int, weight: Tensor) -> None:
        if weight.ndim == 1:
            weight.fill_(1)
            return
        generator = torch.Generator().manual_seed(seed)
        bound = 1 if weight.is_set_to(model.embedding.weight) else weight.shape[1] ** -0.5
        for rows in weight.view(-1).split(2**14):  # Small enough that torch starts no threads of its own.
            rows.copy_(rows.uniform_(-bound, bound, generator=generator).bfloat16())

    weights = [parameter.detach() for parameter in model.parameters()]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(fill, range(len(weights)), weights))
    return model


def seeded_tokens(vocabulary: int, count: int, batch_size: int, length: int) -> list[Tensor]:
    """Micro-batches that follow Zipf's law. The loss falls on them, so a wrong update shows in it."""
    frequencies, generator = 1 / torch.arange(1, vocabulary + 1), torch.Generator().manual_seed(0)
    tokens = torch.multinomial(frequencies, count * batch_size * (length + 1), replacement=True, generator=generator)
    return list(tokens.view(count, batch_size, length + 1))


def checkpoint_layers(model: Llama, reentrant: bool = False) -> None:
    for layer in model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)
