"""The operators in PyTorch."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from slipway_backend.networks.operators import Activation

# A CPU widens so many weights at a time, which then stay in its cache.
_WIDENED_AT_ONCE = 1 << 20


class Operators:
    """They compute in `dtype`. A matrix that is stored in another is widened each time."""

    def __init__(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self._weights, self._dtype = weights, dtype

    def _matrix(self, name: str, rows: Tensor | slice) -> Tensor:
        matrix = self._weights[name][rows]
        if matrix.dtype == torch.int8:
            matrix = (matrix * self._weights[f"{name}.scales"][rows]).flatten(1)
        return matrix.to(self._dtype)

    def embed(self, name: str, ids: Tensor) -> Tensor:
        return self._matrix(name, ids)

    def linear(self, name: str, x: Tensor) -> Tensor:
        matrix, bias = self._weights[name], self._weights.get(f"{name}.bias")
        if matrix.dtype in (self._dtype, torch.float32):
            product = functional.linear(x.to(matrix), matrix)
        else:
            count = -(-_WIDENED_AT_ONCE // x.shape[1]) if x.is_cpu else len(matrix)
            parts = (self._matrix(name, slice(n, n + count)) for n in range(0, len(matrix), count))
            product = self.join([functional.linear(x, part) for part in parts])
        return product if bias is None else product + bias.to(product)

    def linear_by_head(self, name: str, x: Tensor) -> Tensor:
        return torch.einsum("thi,hoi->tho", x.float(), self._weights[name]).to(x.dtype)

    def rms_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        gains = self._weights[name].float()
        return functional.rms_norm(x.float(), gains.shape, gains, epsilon).to(x.dtype)

    def activate(self, x: Tensor, kind: Activation) -> Tensor:
        return functional.silu(x) if kind == "silu" else functional.gelu(x, approximate="tanh")

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def clamp(self, x: Tensor, bound: float) -> Tensor:
        return x.clamp(-bound, bound)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1, torch.float32)

    def total(self, x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)

    def largest(self, x: Tensor) -> Tensor:
        return x.amax(-1)

    def mark_best(self, x: Tensor, count: int) -> Tensor:
        return torch.zeros_like(x).scatter_(-1, x.topk(count).indices, 1)

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        rest = x.shape[-1] - sum(sizes) - 1
        return torch.split(x, [rest if size < 0 else size for size in sizes], -1)

    def halves(self, x: Tensor) -> Sequence[Tensor]:
        return x.chunk(2, -1)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), -1)

    def fold(self, x: Tensor, groups: int) -> Tensor:
        return x.reshape(len(x), groups, x.shape[1] // groups)

    def unfold(self, x: Tensor) -> Tensor:
        return x.flatten(1)

    def rows(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[indices]

    def vector(self, name: str) -> Tensor:
        return self._weights[name][None].to(self._dtype)

    def layer_norm(self, x: Tensor, epsilon: float) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], eps=epsilon)

    def rotation(self, cosines: Tensor, sines: Tensor) -> Callable[[Tensor], Tensor]:
        cosines, sines = self.join([cosines, cosines]), self.join([-sines, sines])
        return lambda x: torch.addcmul(x * cosines, x.roll(x.shape[-1] // 2, -1), sines)

    def attend_all(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries, keys, values = (x.transpose(0, 1)[None] for x in (queries, keys, values))
        return functional.scaled_dot_product_attention(queries, keys, values)[0].transpose(0, 1)

    def neighbours(self, x: Tensor, before: int, after: int) -> Tensor:
        padded = functional.pad(x, (0, 0, before, after))
        return self.join([padded[k : k + len(x)] for k in range(before + after + 1)])

    def spread(self, x: Tensor, count: int) -> Tensor:
        return x.reshape(len(x) * count, -1)

    def to_signal(self, x: Tensor) -> Tensor:
        return x[None, None].permute(0, 3, 1, 2)

    def from_signal(self, x: Tensor) -> Tensor:
        return x[0, :, 0].T

    def convolve(self, name: str, x: Tensor, dilation: int) -> Tensor:
        filters, bias = self._weights[name][:, :, None], self._weights[f"{name}.bias"]
        x = functional.pad(x, (dilation * (filters.shape[3] - 1), 0))
        return functional.conv2d(x, filters, bias, dilation=(1, dilation))

    def prelu(self, name: str, x: Tensor) -> Tensor:
        return x.prelu(self._weights[name])
