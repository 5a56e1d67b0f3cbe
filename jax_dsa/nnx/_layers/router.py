"""The router of a mixture of experts as a layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax.typing import ArrayLike, DTypeLike

from jax_dsa._core import checks
from jax_dsa._formats.windows import fits_rows
from jax_dsa._ops.moe_gate.api import moe_gate
from jax_dsa.nnx._layers import fields
from jax_dsa.nnx._layers.config import RouterConfig
from jax_dsa.nnx._layers.indexer_steps import IMPLEMENTATIONS
from jax_dsa.nnx._layers.layout import checked_ids
from jax_dsa.nnx._layers.parameters import (
    DEFAULT_KERNEL_INIT,
    Parameters,
    Sharding,
    product_sharding,
)


class Router(nnx.Module):
    """DeepSeek-V4's top-k and hash routers, and V3's group-limited one.

    Beside its `kernel[hidden_size, experts]`, it holds the float32 selection `bias[experts]` or the
    int32 table `tid2eid[hash_vocabulary, k]`. No gradient trains those, so they are
    `nnx.BatchStat`s. A new table assigns the experts round-robin.

    Args:
        config: The router's sizes and its way of routing.
        dtype: The dtype of the projection's operands. The default promotes the input with the
            kernel. The logits are always float32.
        param_dtype: The dtype of the kernel.
        kernel_init: The initializer of the kernel.
        sharding: The mesh axes over which to split the kernel's `"hidden"` axis.
        implementation: `"triton"` or `"xla"`, or None for the fastest.
        rngs: The random state for the kernel.

    Raises:
        TypeError: If a configuration, a dtype or `rngs` is of the wrong kind.
        ValueError: If `sharding` or `implementation` is unknown.
    """

    def __init__(
        self,
        config: RouterConfig,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = DEFAULT_KERNEL_INIT,
        sharding: Sharding | None = None,
        implementation: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = fields.instance("config", config, RouterConfig)
        self.implementation = checks.one_of("implementation", implementation, IMPLEMENTATIONS)
        self.dtype = dtype
        make = Parameters(dtype, param_dtype, kernel_init, sharding, rngs)
        self.kernel = make.linear(config.hidden_size, config.experts, ("hidden", None)).kernel
        if config.hash_vocabulary is None:
            self.bias = nnx.BatchStat(jnp.zeros(config.experts, jnp.float32))
        else:
            slots = jnp.arange(config.hash_vocabulary * config.k, dtype=jnp.int32)
            self.tid2eid = nnx.BatchStat(slots.reshape(-1, config.k) % config.experts)

    def __call__(
        self,
        x: ArrayLike,
        token_ids: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        return_scores: bool = False,
    ) -> tuple[jax.Array, ...]:
        """Chooses the experts of each token.

        Args:
            x: Floats `[..., hidden_size]`.
            token_ids: Integers `[...]`, which a hash router needs and the others ignore. An id
                outside the table gets experts -1 and weights 0.
            segment_ids: Integers `[...]`, in which size 1 broadcasts. A token whose id is 0 is
                padding, and gets experts -1, weights 0 and scores 0.
            return_scores: Whether to return every expert's score too.

        Returns:
            float32 `weights[..., k]` and int32 `experts[..., k]`, as `moe_gate` gives them. With
            `return_scores`, float32 `scores[..., experts]` follow.

        Raises:
            TypeError: If `x` does not hold floats, or `token_ids` or `segment_ids` integers.
            ValueError: If a shape does not fit, or a hash router gets no `token_ids`.
        """
        config = self.config
        x = checks.array("x", x, checks.FLOATS)
        if x.shape[-1:] != (config.hidden_size,):
            raise ValueError(f"x must have shape [..., {config.hidden_size}], got {x.shape}")
        is_hash = config.hash_vocabulary is not None
        if is_hash and token_ids is None:
            raise ValueError("token_ids must be given to a hash router, got None")
        is_padding = None if segment_ids is None else _is_padding(segment_ids, x)
        if is_padding is not None:
            x = jnp.where(is_padding, 0, x)
        x, kernel = promote_dtype((x, self.kernel[...]), dtype=self.dtype)
        logits = jnp.dot(
            x, kernel, preferred_element_type=jnp.float32, out_sharding=product_sharding(x, kernel)
        )
        routed = moe_gate(
            logits,
            config.k,
            activation=config.activation,
            token_ids=token_ids if is_hash else None,
            expert_table=self.tid2eid[...] if is_hash else None,
            bias=None if is_hash else self.bias[...],
            scale=config.scale,
            renormalize=config.renormalize,
            num_groups=config.num_groups,
            top_groups=config.top_groups,
            return_scores=return_scores,
            implementation=self.implementation,
        )
        if is_padding is None:
            return routed
        fillers = zip((0, -1, 0), routed, strict=False)
        return tuple(jnp.where(is_padding, filler, part) for filler, part in fillers)


def _is_padding(segment_ids: ArrayLike, x: jax.Array) -> jax.Array:
    ids = checked_ids("segment_ids", segment_ids)
    if not fits_rows(ids.shape, x.shape[:-1]):
        raise ValueError(f"segment_ids must have shape {x.shape[:-1]}, got {ids.shape}")
    return ids[..., None] == 0
