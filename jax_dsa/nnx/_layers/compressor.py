"""DeepSeek-V4's compression: a learned softmax pools each group of tokens into one entry."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import lax

from jax_dsa._core.dims import Dim
from jax_dsa._core.numerics import einsum
from jax_dsa.nnx._layers import compact_state
from jax_dsa.nnx._layers.gathering import gathered, with_whole_rows
from jax_dsa.nnx._layers.layout import Layout
from jax_dsa.nnx._layers.parameters import Parameters, RMSNorm, project
from jax_dsa.nnx._layers.pooling import Pooled, running, select, side_by_side
from jax_dsa.nnx._layers.rings import Rings


@dataclass(frozen=True, kw_only=True)
class CompressorSizes:
    """The sizes of a `Compressor`.

    Attributes:
        hidden_size: The width of a token.
        width: The channels of an entry.
        group: The tokens that one entry stands for.
        overlap: Whether an entry also pools the group before its own.
        norm_epsilon: The epsilon of the entries' norm.
        place_bias: Whether a token's gate has a bias for its place in the group.
    """

    hidden_size: int
    width: int
    group: int
    overlap: bool
    norm_epsilon: float
    place_bias: bool = True


class Compressor(nnx.Module):
    """Makes normed entries, which its owner rotates, rounds and stores.

    Its state is a ring with a slot for each of the last tokens. The slot holds the token's group as
    pooled so far, and then the length of the sequence, which shows whose slot it is. A sequence
    goes on from that one slot, however large its groups are.
    """

    def __init__(self, sizes: CompressorSizes, make: Parameters) -> None:
        self.group, self.width = sizes.group, sizes.width
        channels = (1 + sizes.overlap) * self.width
        self.wkv = make.linear(sizes.hidden_size, channels, ("hidden", "rank"), wide=True)
        if self.group > 1:
            self.wgate = make.linear(sizes.hidden_size, channels, ("hidden", "rank"), wide=True)
        if self.group > 1 and sizes.place_bias:
            self.ape = nnx.Param(
                jnp.zeros((self.group, channels), jnp.float32), **make.metadata(None, "rank")
            )
        self.norm = make.norm(RMSNorm, self.width, sizes.norm_epsilon)

    def init_state(self, rows: Dim, drafts: int) -> jax.Array:
        return jnp.zeros((rows, drafts + 1, 2 * self.wkv.out_features + 1), jnp.float32)

    def __call__(
        self, x: jax.Array, layout: Layout, state: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """The entry `[B, T, width]` of each token that ends a group, and the state after them."""
        entries = project(self.wkv, x)
        if self.group > 1:
            tokens = Pooled(with_whole_rows(entries), self._gates(x, layout))
            tokens, ordered = layout.in_order(tokens), layout.ordered
            if state is None:
                pooled = self._pool(tokens, ordered, tokens, jnp.zeros_like(ordered.earlier, bool))
            else:
                pooled, state = self._go_on(tokens, ordered, state)
            entries = layout.as_given(pooled.mean[..., -self.width :])
        # The projections' results are float32, but entries take the dtype that they computed in.
        x, _ = promote_dtype((x, self.wkv.kernel[...]), dtype=self.wkv.dtype)
        return self.norm(entries.astype(x.dtype)), state

    def _gates(self, x: jax.Array, layout: Layout) -> jax.Array:
        gates = with_whole_rows(project(self.wgate, x))
        if not hasattr(self, "ape"):
            return gates
        # A product and not a gather, whose gradient would add in no fixed order.
        place = jax.nn.one_hot(layout.positions % self.group, self.group, dtype=jnp.float32)
        return gates + einsum("btg,gc->btc", place, gathered(self.ape[...], 1))

    def _go_on(self, tokens: Pooled, layout: Layout, state: jax.Array) -> tuple[Pooled, jax.Array]:
        rings = Rings(layout, state.shape[1])
        is_compact = state.shape[2] == 2 * self.wkv.out_features
        last = rings.resumed_at[..., None] - 1
        slot = compact_state.read(rings, state) if is_compact else rings.read(state, last)[:, :, 0]
        # Unless the read comes first, XLA may keep a copy of the state for it.
        slot, state = lax.optimization_barrier((slot, state))
        is_kept = slot[..., -1] == layout.positions.astype(jnp.float32)
        before = Pooled(*jnp.split(jnp.where(is_kept[..., None], slot[..., :-1], jnp.nan), 2, -1))

        pooled = self._pool(tokens, layout, before, (layout.earlier == 0) & (layout.positions > 0))
        if is_compact:
            return pooled, rings.write(state, compact_state.slots(pooled, layout.positions + 1))
        lengths = jnp.zeros_like(pooled.mean[..., :1]) + (layout.positions[..., None] + 1)
        return pooled, rings.write(state, jnp.concatenate([*pooled, lengths], axis=-1))

    def _pool(self, tokens: Pooled, layout: Layout, before: Pooled, resumes: jax.Array) -> Pooled:
        """Each token's group up to itself. A token that `resumes` a sequence follows `before`."""
        place = layout.positions % self.group
        earlier, is_first = jnp.minimum(layout.earlier, place), place == 0
        if self.wkv.out_features == self.width:
            return running(tokens.joined(before, resumes & ~is_first), earlier, self.group)

        # With overlap, a token has one half for the next group's entry, and one for its own.
        (for_next, for_own), (next_before, own_before) = tokens.halves(), before.halves()
        for_next = running(for_next.joined(next_before, resumes & ~is_first), earlier, self.group)
        previous_group = select(resumes, next_before, for_next.delayed(1))
        for_own = for_own.joined(
            select(is_first, previous_group, own_before),
            resumes | (is_first & (layout.earlier > 0)),
        )
        return side_by_side(for_next, running(for_own, earlier, self.group))
