"""The calls whose exports are stored. Each takes one dict of operands."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_dsa
from tests.compatibility import inputs
from tests.compatibility.inputs import fp4, fp8


@dataclass(frozen=True)
class Call:
    """A function of the library, with operands.

    Attributes:
        function: Takes the operands and `implementation` as keywords.
        operands: Makes them.
        native: The platforms for which its native implementation is stored, beside the reference.
        tolerances: For each result, relative to its largest value. None if all are exact.
        symbolic_shapes: Those of the operands, if the export has any.
        x64: Whether it needs 64-bit integers.
    """

    function: Callable
    operands: Callable[[], dict]
    native: tuple[str, ...] = ("cuda",)
    tolerances: tuple[float, ...] | None = None
    symbolic_shapes: dict | None = None
    x64: bool = False

    def jitted(self, implementation):
        return jax.jit(lambda operands: self.function(**operands, implementation=implementation))

    def export(self, implementation, platform):
        operands = self.operands()
        if self.symbolic_shapes:
            operands = jax.export.symbolic_args_specs(operands, self.symbolic_shapes)
        with jax.enable_x64(self.x64):
            return jax.export.export(
                self.jitted(implementation),
                platforms=[platform],
                disabled_checks=jax_dsa.EXPORT_DISABLED_CHECKS,
            )(operands)


def _scores(dtype):
    return {"scores": inputs.floats("scores", (6, 300), dtype)}


def _scoring(q, queries, heads, keys, weight_dtype=np.float32):
    weights = inputs.integers("weights", (2, queries, heads), -2, 4).astype(weight_dtype)
    return {"q": q("q", 2, queries, heads), "keys": keys, "weights": weights}


def _dense(queries, heads=64):
    return _scoring(fp8, queries, heads, fp8("keys", 2, 256))


def _paged(queries, heads=32):
    return _scoring(fp8, queries, heads, inputs.paged(fp8, 64)) | inputs.windows((2, queries), 256)


def _attention(queries, slots, channels, dtype):
    return {
        "q": inputs.floats("q", (2, queries, 64, channels), dtype),
        "kv": inputs.floats("kv", (2, 200, channels), dtype),
        "indices": inputs.integers("indices", (2, queries, slots), -20, 210),
    }


def _sinks():
    return {"sinks": inputs.floats("sinks", (64,)) + 5}  # About as heavy as all the keys.


def _cotangents(queries, dtype):
    return {
        "d_out": inputs.floats("d_out", (2, queries, 64, 512), dtype),
        "d_lse": 8 * inputs.floats("d_lse", (2, queries, 64)),
    }


def _only_indices(function, **operands):
    return function(**operands)[1]


def _gradients(indices, d_out, d_lse, implementation, **floats):
    attend = partial(_attend, indices=indices, implementation=implementation)
    return jax.vjp(lambda floats: attend(**floats), floats)[1]((d_out, d_lse))[0]


def _written(keys, new, slots, implementation):
    pool = jax_dsa.write_keys(keys.pool, jax_dsa.quantize_fp4(new), slots)
    return jax_dsa.PagedKeys(pool, keys.page_table)


_attend = partial(jax_dsa.sparse_mla, value_dim=512, scale=0.046875, return_lse=True)
_top_k = partial(jax_dsa.top_k, k=16)
_select = partial(jax_dsa.indexer_top_k, k=16)
_BOTH = ("cpu", "cuda")

CALLS = {
    "top_k": Call(_top_k, lambda: _scores(np.float32), _BOTH),
    "top_k_windows": Call(
        partial(_top_k, order="index"),
        lambda: _scores(jnp.bfloat16) | inputs.windows((6,), 300) | inputs.offsets((6,)),
        _BOTH,
    ),
    "top_k_int64": Call(
        partial(_only_indices, _top_k, index_dtype=np.int64),
        lambda: _scores(np.float16) | inputs.offsets((6,)),
        _BOTH,
        x64=True,
    ),
    "scores": Call(jax_dsa.indexer_scores, lambda: _dense(12)),
    "scores_paged": Call(jax_dsa.indexer_scores, lambda: _paged(12)),
    # The budget holds one sequence, so the handler is told which.
    "prefill_chunks": Call(
        partial(_select, memory_budget=400_000), lambda: _dense(12) | inputs.windows((2, 12), 256)
    ),
    "prefill_symbolic": Call(
        _select,
        lambda: _dense(12) | {"ends": inputs.windows((2, 12), 256)["ends"]},
        symbolic_shapes={"q": "b,t,...", "keys": "b,n,...", "weights": "b,t,...", "ends": "b,t"},
    ),
    "fused": Call(partial(_only_indices, _select), lambda: _dense(256)),
    "fused_paged": Call(_select, lambda: _paged(512) | inputs.offsets((2, 512))),
    "decode": Call(partial(_only_indices, _select), lambda: _dense(1)),
    "decode_paged": Call(
        partial(_select, order="score"), lambda: _paged(3) | inputs.offsets((2, 3))
    ),
    "decode_fp4_candidates": Call(
        _select,
        lambda: (
            _scoring(fp4, 3, 64, inputs.paged(fp4, 64), jnp.bfloat16)
            | inputs.windows((2, 3), 256)
            | inputs.offsets((2, 3))
            | {"candidates": inputs.candidates((2, 3), 8)}
        ),
    ),
    "decode_fp4_chunks": Call(
        partial(_select, memory_budget=20_000),
        lambda: _scoring(fp8, 3, 32, fp4("keys", 2, 256)) | inputs.windows((2, 3), 256),
    ),
    "decode_blocks": Call(
        partial(jax_dsa.indexer_candidates, k=6), lambda: _dense(3) | inputs.windows((2, 3), 256)
    ),
    "attention_parts": Call(
        _attend, lambda: _attention(2, 200, 576, jnp.bfloat16), tolerances=(0.02, 0.002)
    ),
    "attention_sinks": Call(
        _attend, lambda: _attention(70, 100, 512, np.float16) | _sinks(), tolerances=(0.02, 0.002)
    ),
    "gradients": Call(
        _gradients,
        lambda: _attention(3, 40, 512, np.float16) | _cotangents(3, np.float16),
        tolerances=(0.03, 0.03),
    ),
    "gradients_sinks": Call(
        _gradients,
        lambda: _attention(3, 100, 576, jnp.bfloat16) | _sinks() | _cotangents(3, jnp.bfloat16),
        tolerances=(0.03, 0.03, 0.03),
    ),
    "write_keys": Call(
        _written,
        lambda: {
            "keys": inputs.paged(fp4, 4),
            "new": inputs.floats("new", (3, 128)),
            "slots": np.array([21, -1, 2], np.int32),
        },
        native=(),
    ),
}


def variants(name):
    """The implementation and platform of each stored export of a call."""
    return [("xla", "cpu"), *(("native", platform) for platform in CALLS[name].native)]


# A symbolic call gets further operands, which give the shapes of its results.
STATIC_CUDA_CALLS = [
    name for name, call in CALLS.items() if "cuda" in call.native and not call.symbolic_shapes
]
