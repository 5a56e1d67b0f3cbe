"""Wrote the files in `v1/`, with the library of commit 0e8ce24.

It needs jax 0.11.2, flax, flatbuffers and pytest, a C++ compiler, and no GPU. From the root:

    old=$(mktemp -d)
    git archive 0e8ce24 | tar -x -C "$old"
    cp -r tests/compatibility "$old/tests"
    (cd "$old" && JAX_PLATFORMS=cpu python -m tests.compatibility.write_v1)

The files are then in `$old/tests/compatibility/v1`. To store a new case, copy only its own files.
"""

import json
import pickle
from functools import partial

import jax
import numpy as np

import jax_dsa
from tests.compatibility import custom_calls, inputs, layers, objects, stored, surface
from tests.compatibility.calls import CALLS, STATIC_CUDA_CALLS, variants


def main():
    assert jax.__version_info__ == stored.EXPORTED_BY
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps paths out of the exports.
    for folder in ("exports", "results", "states", "caches"):
        (stored.FOLDER / folder).mkdir(parents=True, exist_ok=True)
    write_json("surface", surface.public_surface())
    write_calls()
    write_states()
    write_caches()
    write_objects()


def write_calls():
    for name, call in CALLS.items():
        with jax.enable_x64(call.x64):
            write_results(name, call.jitted("xla")(call.operands()), call.tolerances is None)
        for variant in variants(name):
            exported = call.export(*variant)
            assert "triton" not in exported.mlir_module()
            stored.export_path(name, *variant).write_bytes(exported.serialize())
    exports = {name: stored.read_export(name, "native", "cuda") for name in STATIC_CUDA_CALLS}
    write_json("custom_calls", {name: custom_calls.describe(x) for name, x in exports.items()})


def write_states():
    for name in layers.LAYERS:
        variables = layers.variables(layers.abstract(name))
        state = {key: trained(key, x.get_value().shape) for key, x in variables.items()}
        stored.write_arrays(f"states/{name}", state)
        result = layers.step(layers.with_state(name, state), layers.tokens(layers.PREFILL))
        write_results(f"layer_{name}", layers.observed(result))


def trained(key, shape):
    """Values for a variable, such that each one matters."""
    if key.endswith("tid2eid"):
        return inputs.integers(key, shape, 0, layers.ROUTER.experts)
    return inputs.floats(key, shape) / 4 + np.float32(key.endswith("scale"))


def write_caches():
    for name, case in layers.CACHES.items():
        layer, placing = layers.restored(case.layer), layers.placing(name)
        empty = layer.init_cache(case.rows, case.length)
        cache = layers.step(layer, layers.tokens(layers.PREFILL), cache=empty, **placing).cache
        stored.write_arrays(f"caches/{name}", stored.by_path(cache))
        decode, tokens = jax.jit(partial(layers.step, layer)), layers.tokens(layers.DECODE)
        write_results(f"cache_{name}", layers.observed(decode(tokens, cache=cache, **placing)))
        if name in layers.EXPORTED_STEPS:
            exported = jax.export.export(decode)(tokens, cache=cache, **placing)
            stored.export_path(f"step_{name}").write_bytes(exported.serialize())


def write_objects():
    for name, contents in (("pytrees", objects.pytrees()), ("configs", objects.configs())):
        (stored.FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(contents, protocol=4))
    write_results("pickles", objects.select(objects.pytrees()), is_exact=True)
    pools = {format: objects.pool(format) for format in objects.QUANTIZERS}
    stored.write_arrays("pools", {name: jax_dsa.pool_to_bytes(x) for name, x in pools.items()})
    for format, pool in pools.items():
        write_results(f"pool_{format}", pool.dequantize(), is_exact=True)


def write_results(name, results, is_exact=False):
    stored.write_arrays(f"results/{name}", stored.summary(results, is_exact))


def write_json(name, contents):
    (stored.FOLDER / f"{name}.json").write_text(json.dumps(contents, indent=1) + "\n")


if __name__ == "__main__":
    main()
