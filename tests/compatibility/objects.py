"""The objects that are stored as pickles, and the pools that are stored as bytes.

Pickled arrays are NumPy's: whether a pickled `jax.Array` loads in another release is up to JAX.
"""

import jax_dsa
from jax_dsa.nnx import PRESETS, AttentionResult, Selection
from tests.compatibility import inputs, layers

QUANTIZERS = {"fp8": jax_dsa.quantize_fp8, "fp4": jax_dsa.quantize_fp4}


def pool(format):
    magnitudes = 2.0 ** inputs.integers("magnitudes", (3, 4, 1), -6, 7).astype("float32")
    return QUANTIZERS[format](inputs.floats("pool", (3, 4, 128)) * magnitudes)


def pytrees():
    indices, cache = inputs.integers("indices", (2, 3, 4), -1, 9), {"keys": inputs.fp8("k", 2, 2)}
    return {
        "fp8": inputs.fp8("q", 2, 3, 2),
        "fp4": inputs.fp4("q", 2, 3, 2),
        "paged_keys": inputs.paged(inputs.fp4, 8),
        "candidates": inputs.candidates((2, 3), 2),
        "attention_result": AttentionResult(
            out=inputs.floats("out", (2, 3, 8)),
            indices=indices,
            cache={"latents": inputs.floats("latents", (2, 2, 8)), "indexer": cache},
            indexer_loss=inputs.floats("loss", (2, 3)),
        ),
        "selection": Selection(
            indices=indices,
            cache=cache,
            q=inputs.floats("q", (2, 3, 2, 8)),
            keys=inputs.floats("keys", (2, 3, 8)),
            weights=inputs.floats("weights", (2, 3, 2)),
            **inputs.windows((2, 3), 32),
        ),
    }


def configs():
    return {
        "yarn": layers.YARN,
        "rope": layers.ROPE,
        "attention": layers.ATTENTION,
        "indexer": layers.COMPRESSED,
        "router": layers.ROUTER,
        **PRESETS,
    }


def select(pytrees):
    """A call that reads each kind of operand among them."""
    return [
        jax_dsa.indexer_top_k(
            pytrees[format],
            pytrees["paged_keys"],
            inputs.floats("weights", (2, 3, 2)),
            4,
            ends=30,
            candidates=pytrees["candidates"],
        )
        for format in QUANTIZERS
    ]
