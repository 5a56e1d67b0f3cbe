"""Rotary position embeddings."""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_dsa._core import checks
from jax_dsa._formats.rotation import Rotation
from jax_dsa.nnx._layers import fields


@dataclass(frozen=True, kw_only=True)
class Yarn:
    """YaRN's stretch of the slow frequencies, for contexts longer than the one trained on.

    Attributes:
        factor: What the slowest frequencies are divided by.
        length: The original context length.
        beta_fast: Pairs that turn more often than this in `length` tokens keep their frequency.
        beta_slow: Pairs that turn less often than this are stretched in full.
        magnitude: A factor on the rotated channels.

    Raises:
        TypeError: If a field has the wrong type.
        ValueError: If a field is not positive and finite.
    """

    factor: float
    length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    magnitude: float = 1.0

    def __post_init__(self) -> None:
        fields.counts(self, "length")
        fields.positive_numbers(self, "factor", "beta_fast", "beta_slow", "magnitude")


@dataclass(frozen=True, kw_only=True)
class Rope:
    """A rotation of some channels by position. Calling it applies it.

    Attributes:
        channels: How many channels turn, in pairs.
        layout: `"half_split"` pairs channel `i` with `i + channels / 2`, and `"interleaved"` pairs
            neighbours. The wrong one costs accuracy and raises no error, so there is no default.
        place: Whether the `"first"` or the `"last"` channels of a vector turn.
        base: Pair `i` turns by `base ** (-2 * i / channels)` radians a position.
        yarn: A stretch of those frequencies.

    Raises:
        TypeError: If a field has the wrong type.
        ValueError: If `channels` is odd or below 2, `base` is not positive, or `layout` or `place`
            is unknown.
    """

    channels: int
    layout: Literal["half_split", "interleaved"]
    place: Literal["first", "last"] = "first"
    base: float = 10_000.0
    yarn: Yarn | None = None

    def __post_init__(self) -> None:
        if checks.count("channels", self.channels, least=2) % 2:
            raise ValueError(f"channels must be even, got {self.channels}")
        checks.one_of("layout", self.layout, ("half_split", "interleaved"))
        checks.one_of("place", self.place, ("first", "last"))
        fields.positive_numbers(self, "base")
        if self.yarn is not None:
            fields.instance("yarn", self.yarn, Yarn)

    def __call__(self, x: ArrayLike, positions: ArrayLike) -> jax.Array:
        """Rotates each vector by its position, computing in float32.

        Args:
            x: Floats `[..., D]`, with `D` at least `channels`.
            positions: Integers with the leading axes of `x`, such as `[B, T]` for `[B, T, H, D]`.
                An axis of size 1 broadcasts.

        Returns:
            An array with the shape and dtype of `x`.

        Raises:
            TypeError: If `x` does not hold floats, or `positions` integers.
            ValueError: If a shape does not fit.
        """
        x = checks.array("x", x, checks.FLOATS, "D")
        positions = checks.integers("positions", positions)
        if x.shape[-1] < self.channels:
            raise ValueError(f"x must have at least {self.channels} channels, got shape {x.shape}")
        leading = zip(positions.shape, x.shape, strict=False)
        if positions.ndim >= x.ndim or any(size not in (1, own) for size, own in leading):
            raise ValueError(
                f"positions must have the leading axes of x {x.shape}, got {positions.shape}"
            )
        return self._at(positions)(x, 0 if self.place == "first" else None)

    def _at(self, positions: jax.Array) -> Rotation:
        frequencies = lax.expand_dims(self._frequencies(), range(positions.ndim))
        angles = positions[..., None].astype(jnp.float32) * frequencies
        magnitude = float(self.yarn.magnitude) if self.yarn else 1.0
        # Without the barrier, XLA works out the sines again for every head.
        cos, sin = lax.optimization_barrier(
            (magnitude * jnp.cos(angles), magnitude * jnp.sin(angles))
        )
        return Rotation(cos, sin, is_interleaved=self.layout == "interleaved")

    def _frequencies(self) -> np.ndarray:
        pair = np.arange(self.channels // 2)
        frequencies = float(self.base) ** (-2 * pair / self.channels)
        if yarn := self.yarn:
            fast, slow = (
                self.channels / 2 * math.log(yarn.length / (2 * math.pi * turns), self.base)
                for turns in (yarn.beta_fast, yarn.beta_slow)
            )
            low, high = max(math.floor(fast), 0), min(math.ceil(slow), self.channels - 1)
            stretched = np.clip((pair - low) / (high - low or 1e-3), 0, 1)
            frequencies *= 1 - stretched + stretched / yarn.factor
        return frequencies.astype(np.float32)
