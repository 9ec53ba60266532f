"""What a network is written with. One engine runs these, and another makes a graph of them.

Weights go by name. A linear layer's are [out, in], and a convolution's [out, in, taps]. Each has a
bias if there is a `NAME.bias`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

# An engine's own, with + - * and / defined. Axis 0 counts tokens.
Tensor = Any
# From `Operators` and some tensors to one tensor.
Program = Callable[..., Tensor]
Activation = Literal["silu", "gelu_tanh"]


class Operators(Protocol):
    """Unless they say otherwise, they work along the last axis."""

    def embed(self, name: str, ids: Tensor) -> Tensor: ...

    def linear(self, name: str, x: Tensor) -> Tensor: ...

    def linear_by_head(self, name: str, x: Tensor) -> Tensor:
        """[tokens, heads, in] by weights of [heads, out, in]."""

    def rms_norm(self, name: str, x: Tensor, epsilon: float) -> Tensor: ...

    def activate(self, x: Tensor, kind: Activation) -> Tensor: ...

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def tanh(self, x: Tensor) -> Tensor: ...

    def clamp(self, x: Tensor, bound: float) -> Tensor: ...

    def softmax(self, x: Tensor) -> Tensor: ...

    def total(self, x: Tensor) -> Tensor:
        """Keeps the axis."""

    def largest(self, x: Tensor) -> Tensor:
        """Drops the axis."""

    def mark_best(self, x: Tensor, count: int) -> Tensor:
        """1 at the `count` largest, and 0 elsewhere."""

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """One size may be -1, for the rest."""

    def halves(self, x: Tensor) -> Sequence[Tensor]: ...

    def join(self, parts: Sequence[Tensor]) -> Tensor: ...

    def fold(self, x: Tensor, groups: int) -> Tensor:
        """[tokens, n] as [tokens, groups, n / groups]."""

    def unfold(self, x: Tensor) -> Tensor: ...

    def rows(self, x: Tensor, indices: Tensor) -> Tensor:
        """Along axis 0."""

    def vector(self, name: str) -> Tensor:
        """As one token."""

    def layer_norm(self, x: Tensor, epsilon: float) -> Tensor:
        """With no weights."""

    def rotation(self, cosines: Tensor, sines: Tensor) -> Callable[[Tensor], Tensor]:
        """Turns channel k of [tokens, heads, size] with k + size / 2, by [tokens, 1, size / 2]."""

    def attend_all(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Every token sees every other. All are [tokens, heads, size]."""

    def neighbours(self, x: Tensor, before: int, after: int) -> Tensor:
        """Each token joined with those around it, the earliest first. Past the ends are zeros."""

    def spread(self, x: Tensor, count: int) -> Tensor:
        """[tokens, n] as [tokens * count, n / count]."""

    def to_signal(self, x: Tensor) -> Tensor:
        """[tokens, channels] in the layout that `convolve` takes."""

    def from_signal(self, x: Tensor) -> Tensor: ...

    def convolve(self, name: str, x: Tensor, dilation: int) -> Tensor:
        """Causally, with zeros before the start."""

    def prelu(self, name: str, x: Tensor) -> Tensor:
        """With one slope."""
