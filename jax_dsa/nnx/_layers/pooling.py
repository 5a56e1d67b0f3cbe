"""A softmax over tokens for each channel, which can take in one token after another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_dsa._core.dims import is_symbolic_dim
from jax_dsa.nnx._layers.runs import delayed


class Pooled(NamedTuple):
    """Some tokens, pooled. One token is its own value and gate.

    Attributes:
        mean: `[B, T, C]`: their values, weighted by the softmax of their gates.
        lse: The log-sum-exp of those gates.
    """

    mean: jax.Array
    lse: jax.Array

    def joined(self, other: "Pooled", mask: jax.Array) -> "Pooled":
        """These tokens together with the `other` ones, where `mask[B, T]` holds."""
        other = select(mask, other, self)  # So a NaN that is masked reaches no gradient either.
        share = jax.nn.sigmoid(other.lse - self.lse)
        mean = self.mean + share * (other.mean - self.mean)
        return select(mask, Pooled(mean, jnp.logaddexp(self.lse, other.lse)), self)

    def delayed(self, tokens: int) -> "Pooled":
        return Pooled(delayed(self.mean, tokens), delayed(self.lse, tokens))

    def halves(self) -> list["Pooled"]:
        return list(map(Pooled, jnp.split(self.mean, 2, -1), jnp.split(self.lse, 2, -1)))


def select(mask: jax.Array, chosen: Pooled, other: Pooled) -> Pooled:
    return jax.tree.map(lambda a, b: jnp.where(mask[..., None], a, b), chosen, other)


def side_by_side(*parts: Pooled) -> Pooled:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, -1), *parts)


def running(tokens: Pooled, earlier: jax.Array, group: int) -> Pooled:
    """Pools each token with the `earlier[B, T]` before it, which are fewer than `group`.

    Each pass doubles the reach, so a group of 128 takes seven, and a decode step none.
    """
    count = tokens.mean.shape[1]
    longest = group if is_symbolic_dim(count) else min(group, count)
    for power in range(max(longest - 1, 0).bit_length()):
        tokens = tokens.joined(tokens.delayed(2**power), earlier >= 2**power)
    return tokens
