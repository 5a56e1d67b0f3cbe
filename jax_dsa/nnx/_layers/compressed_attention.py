"""The attention layer of DeepSeek-V4 and V4.1: a window of tokens, and compressed entries."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim, ceil_div, is_multiple, is_symbolic_dim
from jax_dsa._formats.key_sets import KeySet
from jax_dsa._ops.attention.api import sparse_mla
from jax_dsa._ops.attention.merge import merge_attention
from jax_dsa.nnx._layers import fields
from jax_dsa.nnx._layers.caches import (
    Cache,
    check_cache,
    check_sizes,
    filled_cache,
    present,
    state_sizes,
)
from jax_dsa.nnx._layers.compressor import Compressor, CompressorSizes
from jax_dsa.nnx._layers.config import CompressedAttentionConfig, IndexerConfig, check_fit
from jax_dsa.nnx._layers.indexer_steps import IMPLEMENTATIONS, IndexerSteps
from jax_dsa.nnx._layers.layout import Layout, checked_selection, checked_tokens, lay_out
from jax_dsa.nnx._layers.own_pages import PageAxis, on_own_pages
from jax_dsa.nnx._layers.parameters import (
    DEFAULT_KERNEL_INIT,
    Parameters,
    RMSNorm,
    Sharding,
    project,
    project_groups,
)
from jax_dsa.nnx._layers.rounding import Rounding, in_dtype_of
from jax_dsa.nnx._layers.shared import SharedKeys, check_borrowed
from jax_dsa.nnx._layers.window import empty_window, window_in_cache, window_in_call


class CompressedAttentionResult(NamedTuple):
    """What `CompressedAttention` returns.

    Attributes:
        out: `[B, T, hidden_size]`, with 0 for padding.
        indices: int32 `[B, T, k]`: the chosen entries. They count along a row of entries, or of the
            page table. They are None if nothing chose any.
        cache: The updated cache, if one was given.
        indexer_loss: float32 `[B, T]`, with 0 for padding, if it was asked for.
        shared: In V4.1, the `shared` argument of the next layer. It refers to caches, so a jitted
            function that returns it has to copy them.
    """

    out: jax.Array
    indices: jax.Array | None
    cache: Cache | None
    indexer_loss: jax.Array | None
    shared: SharedKeys | None


jax.export.register_namedtuple_serialization(
    CompressedAttentionResult, serialized_name="jax_dsa.nnx.CompressedAttentionResult"
)


class CompressedAttention(nnx.Module):
    """The attention of DeepSeek-V4 and V4.1, for training, prefill and decode.

    One softmax covers a window of recent tokens, entries that each stand for a group of tokens,
    and a sink. An indexer chooses the entries. A layer with none reads all that it sees, unless it
    borrows them, and with them an earlier layer's choice.

    Args:
        config: The layer's sizes and kind.
        indexer: The indexer's config, or None for a layer that has none.
        dtype: The dtype to compute in. The default promotes the input with the matrices. The GPU
            kernels take bfloat16 and float16.
        param_dtype: The dtype of the matrices. The other parameters are always float32.
        kernel_init: The initializer of the projections.
        sharding: The mesh axes over which to split the parameters' `"heads"`, `"hidden"` and
            `"rank"` axes. Several of them may name the same mesh axis. Each device must get whole
            output groups.
        deterministic_gradients: Whether the keys' gradients repeat bit for bit, which is slower.
        implementation: `"triton"` or `"xla"` for every op, or None for the fastest.
        rngs: The random state for the parameters.

    Raises:
        TypeError: If a configuration, a dtype or `rngs` is of the wrong kind.
        ValueError: If `sharding` or `implementation` is unknown, or if the indexer's `hidden_size`,
            `q_rank`, `compression` or `key_source` does not fit the layer.
    """

    def __init__(
        self,
        config: CompressedAttentionConfig,
        indexer: IndexerConfig | None,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = DEFAULT_KERNEL_INIT,
        sharding: Sharding | None = None,
        deterministic_gradients: bool = False,
        implementation: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = fields.instance("config", config, CompressedAttentionConfig)
        self.implementation = checks.one_of("implementation", implementation, IMPLEMENTATIONS)
        self.fixed_order = checks.flag("deterministic_gradients", deterministic_gradients)
        make = Parameters(dtype, param_dtype, kernel_init, sharding, rngs)
        self.cache_dtype = make.cache_dtype
        hidden, width, epsilon = config.hidden_size, config.head_dim, config.norm_epsilon
        channels, ranks = config.heads * width, config.output_groups * config.output_rank

        self.wq_a = make.linear(hidden, config.q_rank, ("hidden", "rank"))
        self.q_norm = make.norm(RMSNorm, config.q_rank, epsilon)
        self.wq_b = make.linear(config.q_rank, channels, ("rank", "heads"))
        self.wkv = make.linear(hidden, width, ("hidden", "rank"))
        self.kv_norm = make.norm(RMSNorm, width, epsilon)
        self.attn_sink = nnx.Param(jnp.zeros(config.heads, jnp.float32))
        self.wo_a = make.linear(channels // config.output_groups, ranks, ("rank", "heads"))
        self.wo_b = make.linear(ranks, hidden, ("heads", "hidden"))
        self.compressor: Compressor | None = nnx.data(None)
        if config.compression and not config.borrows_entries:
            sizes = CompressorSizes(
                hidden_size=hidden,
                width=width,
                group=config.compression,
                overlap=config.overlap,
                norm_epsilon=epsilon,
                place_bias=config.version == "v4",
            )
            self.compressor = Compressor(sizes, make)
        self.indexer: IndexerSteps | None = nnx.data(None)
        if indexer is not None:
            _check_indexer(indexer, config)
            self.indexer = IndexerSteps(indexer, make, implementation, entry_dim=width)

    def init_cache(
        self, rows: Dim, length: Dim, *, sequences: Dim | None = None, drafts: int = 8
    ) -> Cache:
        """Makes an empty cache.

        Args:
            rows: The number of sequences, or of pages.
            length: The tokens in each. A page must hold a multiple of `config.compression`. With
                `context_axis`, it counts those of one device.
            sequences: For pages, the number of sequences to keep state for.
            drafts: How many tokens a sequence must be able to go back, as after rejected drafts.

        Returns:
            A dict. Its `"state"` holds the window and the unfinished groups, in arrays whose first
            axis counts sequences and whose size does not depend on `length`. A layer that makes
            entries also has `"entries"` and, with an indexer, `"index_keys"`. Both are
            `[rows, length / compression, D]`.

        Raises:
            TypeError: If a size is neither an integer nor symbolic.
            ValueError: If a size is below 1, `drafts` is negative, or a page would split a group.
        """
        config, zero = self.config, jnp.zeros(self.config.head_dim, self.cache_dtype)
        check_sizes(rows=rows, length=length)
        states, drafts = state_sizes(rows, sequences, drafts)
        state = empty_window(states, config.window + drafts, self._window_rule.for_cache(zero))
        if self.compressor is None:
            return {"state": state}
        group = config.compression
        if not (sequences is None or is_symbolic_dim(length) or is_multiple(length, group)):
            raise ValueError(f"length must be a multiple of {group} for pages, got {length}")
        length = ceil_div(length, group)
        cache: Cache = {"entries": filled_cache(rows, length, self._entry_rule.for_cache(zero))}
        if group > 1:
            state["compressor"] = self.compressor.init_state(states, drafts)
        if self.indexer is not None:
            cache["index_keys"] = self.indexer._empty_keys(rows, length)
            if self.indexer._compresses:
                state["indexer"] = self.indexer.compressor.init_state(states, drafts)
        return cache | {"state": state}

    def __call__(
        self,
        x: ArrayLike,
        positions: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        cache: Cache | None = None,
        page_table: ArrayLike | None = None,
        starts: ArrayLike | None = None,
        sequences: ArrayLike | None = None,
        context_axis: Hashable = None,
        page_axis: PageAxis = None,
        shared: SharedKeys | None = None,
        indices: ArrayLike | None = None,
        dense: bool = False,
        with_loss: bool = False,
    ) -> CompressedAttentionResult:
        """Attends causally from each token of `x[B, T, hidden_size]`.

        Args:
            x: The layer's input, after its norm.
            positions: Integers `[B, T]` or `[1, T]`, as `SparseAttention` takes them. With a cache,
                a sequence's tokens must be adjacent and in order, unless `segment_ids` are given.
            segment_ids: Integers `[B, T]` or `[1, T]`, as `SparseAttention` takes them.
            cache: From `init_cache`, or from the last call. Row `b` belongs to sequence `b`.
            page_table: Integers `[B, max_pages]`, to use the cache's rows as a pool of pages. It
                needs `sequences`.
            starts: Integers `[B, T]` or `[1, T]`, to keep several sequences in one row of the page
                table: the token at which each token's sequence begins there, at a page's start.
            sequences: With `page_table`, the number under which each row's state is kept, as
                integers `[B]`, or with `starts` each token's, as `[B, T]`. A number that the cache
                does not have marks padding.
            context_axis: Inside `shard_map`, the mesh axis that splits the cache's entries. Every
                device keeps all of the state. It must be None for a layer that picks candidates.
            page_axis: The mesh axis over which the batch and the cache's rows are both split.
                `page_table` and `sequences` then number what a row's own device has, from 0.
            shared: In V4.1, what the layer before this one returned under that name, for the same
                tokens and the same pages.
            indices: Integers `[B, T, k]`: a selection of entries, which replaces any other. Those
                that a token does not see are left out.
            dense: Whether to attend to every visible entry, as the indexer's warm-up does.
            with_loss: Whether to work out the indexer's loss, over the entries attended to.

        Returns:
            A `CompressedAttentionResult`. A token's output is NaN if it depends on state that the
            cache no longer holds.

        Raises:
            TypeError: If an array has the wrong dtype, or `cache` or `shared` is of another kind.
            ValueError: If a shape does not fit, or the arguments do not go together. A cache needs
                `positions`, and the five arguments after it need a cache. `with_loss` needs an
                indexer and no cache, and `indices` need entries. `shared` must hold all that the
                layer takes from earlier ones.
        """
        config = self.config
        x = checked_tokens("x", x, config.hidden_size)
        dense, with_loss = checks.flag("dense", dense), checks.flag("with_loss", with_loss)
        check_cache(cache, self.init_cache, rings="state")
        if with_loss and (cache is not None or self.indexer is None):
            raise ValueError("with_loss must be False with a cache or with no indexer, got True")
        if indices is not None:
            if not config.compression:
                raise ValueError("indices must be None for a layer with the window alone")
            indices = checked_selection("indices", indices, x)
        indexer_config = None if self.indexer is None else self.indexer.config
        check_borrowed(shared, config, indexer_config, x, cache is not None)
        placing: dict[str, Any] = {
            "x": x,
            "positions": positions,
            "segment_ids": segment_ids,
            "cache": cache,
            "shared": shared,
            "page_table": page_table,
            "starts": starts,
            "sequences": sequences,
        }
        if page_axis is not None:
            placing["indices"], static = indices, {"context_axis": context_axis, "dense": dense}
            return on_own_pages(CompressedAttention.__call__, self, page_axis, placing, **static)
        layout = self._lay_out(**placing, context_axis=context_axis)

        x = layout.without_padding(x)
        q_latent = self.q_norm(project(self.wq_a, x))
        q = self._queries(q_latent, layout)
        recent, cache, is_lost = self._window(x, layout, cache)
        if not config.compression:
            out, _ = self._attend(q, [recent], layout, is_lost)
            return CompressedAttentionResult(out, None, cache, None, shared)

        if self.compressor is not None:
            shared, cache = self._compress(x, layout, cache, shared)
        assert shared is not None
        loss, are_own = None, indices is None and self.indexer is not None
        if self.indexer is not None:
            own, candidates = self.indexer._choose(
                *lax.stop_gradient((x, q_latent)), shared.index_keys, layout, shared.candidates
            )
            shared = replace(shared, indices=own.indices, candidates=candidates)
        if indices is not None:
            shared = replace(shared, indices=indices)
        read = None if dense else shared.indices
        entries = KeySet(
            layout.by_column(shared.entries), **layout.chosen(read, are_visible=are_own)
        )
        out, lse = self._attend(q, [recent, entries], layout, is_lost)
        if with_loss:
            assert self.indexer is not None and isinstance(shared.entries, jax.Array)
            lse = jnp.logaddexp(lse, self.attn_sink[...][None, None])
            loss = self.indexer._loss(
                own, q, shared.entries, read, lse=lse, deterministic=self.fixed_order
            )
        offered = shared if config.version == "v4.1" else None
        return CompressedAttentionResult(out, shared.indices, cache, loss, offered)

    @property
    def _entry_rule(self) -> Rounding:
        return Rounding(self.config.quantization, self.config.rope.channels)

    @property
    def _window_rule(self) -> Rounding:
        rule = self._entry_rule
        return replace(rule, format="v4.1") if rule.format == "v4.1_fp4" else rule

    def _lay_out(
        self,
        x: jax.Array,
        positions: Any,
        segment_ids: Any,
        cache: Cache | None,
        shared: SharedKeys | None,
        page_table: Any,
        starts: Any,
        sequences: Any,
        context_axis: Hashable,
    ) -> Layout:
        if cache is not None and page_table is not None and sequences is None:
            raise ValueError(
                "sequences must be given with a page_table, got None. This layer keeps its window "
                "for each sequence: pass their number to init_cache, and each row's to the call"
            )
        if context_axis is not None and self.indexer and self.indexer.config.candidate_blocks:
            raise ValueError(f"context_axis must be None to pick candidates, got {context_axis!r}")
        group, state = max(self.config.compression, 1), cache and cache["state"]
        entries = cache and cache.get("entries", state)
        if cache and shared and self.config.borrows_entries:
            entries = shared.entries
        return lay_out(
            x,
            positions,
            group,
            entries,
            segment_ids=segment_ids,
            page_table=page_table,
            starts=None if starts is None else checks.integers("starts", starts) // group,
            context_axis=context_axis,
            sequences=sequences,
            state=state,
        )

    def _queries(self, q_latent: jax.Array, layout: Layout) -> jax.Array:
        config = self.config
        q = project(self.wq_b, q_latent).reshape(*q_latent.shape[:2], config.heads, config.head_dim)
        if config.version != "v4":
            return config.rope(q, layout.positions)
        # The norm's factor comes last, so that it and the rotation write the queries only once.
        wide = q.astype(jnp.float32)
        factor = lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + float(config.norm_epsilon))
        return (config.rope(wide, layout.positions) * factor).astype(q.dtype)

    def _window(
        self, x: jax.Array, layout: Layout, cache: Cache | None
    ) -> tuple[KeySet, Cache | None, jax.Array | None]:
        config, rule = self.config, self._window_rule
        keys = config.rope(self.kv_norm(project(self.wkv, x)), layout.positions)
        keys, ordered, is_lost = layout.in_order(keys), layout.ordered, None
        if cache is None:
            seen = window_in_call(rule.as_floats(keys), ordered, config.window)
        else:
            stored, state = rule.for_cache(keys), cache["state"]
            seen, ring, is_lost = window_in_cache(stored, ordered, config.window, state)
            cache = cache | {"state": state | ring}
        *chosen, is_lost = layout.as_given((seen.indices, seen.starts, seen.ends, is_lost))
        return KeySet(seen.kv, *chosen), cache, is_lost

    def _compress(
        self, x: jax.Array, layout: Layout, cache: Cache | None, earlier: SharedKeys | None
    ) -> tuple[SharedKeys, Cache | None]:
        """Makes the entries and their index keys, from which nothing has been chosen yet."""
        assert self.compressor is not None
        stored, state = (cache, cache["state"]) if cache else ({}, {})
        latents, pending = self.compressor(x, layout, state.get("compressor"))
        entries: Any = self.config.rope(latents, layout.group_positions)
        if cache is None:
            entries = self._entry_rule.as_floats(layout.packed(entries))
        else:
            entries = layout.write(cache["entries"], self._entry_rule.for_cache(entries))
        keys = pending_keys = candidates = None
        if self.indexer is not None:
            source = latents if self.indexer.config.key_source == "entries" else x
            keys, pending_keys = self.indexer._keys(
                lax.stop_gradient(source), layout, stored.get("index_keys"), state.get("indexer")
            )
        if earlier is not None and earlier.compression == layout.compression:
            candidates = earlier.candidates
        state = state | present(compressor=pending, indexer=pending_keys)
        cache = cache and present(entries=entries, index_keys=keys, state=state)
        made = SharedKeys(entries, keys, None, candidates, layout.compression, layout.is_cached)
        return made, cache

    def _attend(
        self, q: jax.Array, keys: list[KeySet], layout: Layout, is_lost: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The layer's output, and the heads' log-sum-exp without the sinks."""
        config, sinks, dtype = self.config, self.attn_sink[...], q.dtype
        q = in_dtype_of(keys[0].kv, q)
        options: dict[str, Any] = {
            "value_dim": config.head_dim,
            "return_lse": True,
            "deterministic": self.fixed_order,
            "implementation": self.implementation,
        }
        if layout.context_axis is None or len(keys) == 1:
            out, lse = sparse_mla(q, keys, sinks=sinks, **options)
        else:
            # Every device has the window, which must count once.
            is_first = lax.axis_index(layout.context_axis) == 0
            ends = jnp.iinfo(jnp.int32).max if keys[0].ends is None else keys[0].ends
            keys = [replace(keys[0], ends=jnp.where(is_first, ends, 0)), keys[1]]
            parts = sparse_mla(q, keys, **options)
            out, lse = merge_attention(
                *parts, axis_name=layout.context_axis, sinks=sinks, return_lse=True
            )
        out = lax.collapse(config.rope(out.astype(dtype), -layout.positions), 2)
        out = project(self.wo_b, project_groups(self.wo_a, out, config.output_groups))
        out = layout.showing_refusals(out)
        return out if is_lost is None else jnp.where(is_lost[..., None], jnp.nan, out), lse


def _check_indexer(indexer: IndexerConfig, config: CompressedAttentionConfig) -> None:
    if not config.compression:
        raise ValueError("indexer must be None for a layer with the window alone")
    needed: dict[str, Any] = {"key_source": "shared" if config.borrows_entries else "entries"}
    if config.version == "v4":
        needed = {"key_source": "input", "candidate_blocks": None, "uses_candidates": False}
    sizes = {name: getattr(config, name) for name in ("hidden_size", "q_rank", "compression")}
    check_fit(indexer, **sizes, **needed)
