"""`CompressedAttention` on several devices, and in exports."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_dsa.nnx import CompressedAttention, SharedKeys
from tests.compatibility.compiling import quick_jit
from tests.nnx.compressed_models import HIDDEN, model, outs, through
from tests.support import programs
from tests.support.layers import assert_close, normal

X, POSITIONS = normal(2, 24, HIDDEN), np.arange(24, dtype=np.int32)[None]


def expected_of(name, number):
    return np.stack([model(name).oracle(x)[number].output for x in X])


def split_copy(layer, mesh, sharding):
    configs = layer.config, layer.indexer.config
    like = nnx.eval_shape(
        lambda: CompressedAttention(*configs, sharding=sharding, rngs=nnx.Rngs(0))
    )
    specs = [getattr(x.sharding, "spec", P()) for x in jax.tree.leaves(like)]
    placed = map(jax.device_put, jax.tree.leaves(layer), [NamedSharding(mesh, s) for s in specs])
    return jax.tree.unflatten(jax.tree.structure(like), placed)


def prefill_and_decode(layer, x, cache, **placing):
    first = layer(x[:, :-1], POSITIONS[:, :-1], cache=cache, **placing)
    return first.out, layer(x[:, -1:], POSITIONS[:, -1:], cache=first.cache, **placing).out


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_split_batch_and_split_heads_need_only_the_sum_of_the_output(kind):
    layer = model("v4").layers[1]
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("data", "model"), (kind, kind))):
        x, cache = jax.device_put((X, layer.init_cache(2, 24)), P("data"))
        layer = split_copy(layer, mesh, {"heads": "model"})
        assert layer.wo_a.kernel[...].sharding.spec == P(None, "model")
        compiled = quick_jit(prefill_and_decode).lower(layer, x, cache).compile()
        got = compiled(layer, x, cache)
    assert {name for name in programs.COLLECTIVES if f" {name}(" in compiled.as_text()} == {
        "all-reduce"
    }
    assert_close(np.concatenate(got, 1), expected_of("v4", 1))


@pytest.mark.parametrize("name, number", [("v4", 1), ("v4.1", 2)])
@pytest.mark.parametrize(
    "rows, sharding",
    [(P("data", "model"), None), (P("data"), {"heads": "model", "hidden": "data"})],
    ids=["tokens", "parameters"],
)
def test_training_and_every_cache_trace_under_explicit_axes(name, number, rows, sharding):
    def step(layer, x, table, sequences):
        def loss(layer):
            result = layer(x, with_loss=True)
            return (result.out**2).sum() + result.indexer_loss.sum()

        paged = {"cache": layer.init_cache(4, 12, sequences=2), "page_table": table}
        packed = {"starts": 0 * POSITIONS, "sequences": sequences[:, None] + 0 * POSITIONS}
        placings = (
            {"cache": layer.init_cache(2, 24)},
            paged | {"sequences": sequences},
            paged | packed,
        )
        return jax.grad(loss)(layer), [layer(x, POSITIONS, **each).out for each in placings]

    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("data", "model"))):
        layer = split_copy(model(name, True, 512, 64).layers[number], mesh, sharding)
        paging = jax.device_put((np.int32([[0, 1], [2, 3]]), np.int32([1, 0])), P("data"))
        gradients, results = jax.eval_shape(step, layer, jax.device_put(X, rows), *paging)
    assert {out.sharding.spec[0] for out in results} == {"data"}
    assert gradients.wo_b.kernel.sharding.spec == layer.wo_b.kernel.sharding.spec


def test_entries_that_are_split_along_the_context():
    @quick_jit
    @jax.shard_map(mesh=jax.make_mesh((3,), ("context",)), in_specs=P(), out_specs=P())
    def split(layer, x):
        return prefill_and_decode(layer, x, layer.init_cache(2, 8), context_axis="context")

    got = split(jax.device_get(model("v4").layers[1]), X)
    assert_close(np.concatenate(got, 1), expected_of("v4", 1))


@pytest.mark.parametrize("name, numbers, cached", [("v4", [1], True), ("v4.1", [2, 4], False)])
def test_one_export_serves_all_sizes(name, numbers, cached):
    layers = [model(name).layers[n] for n in numbers]

    def caches(rows, length):
        return [layer.init_cache(rows, length) for layer in layers] if cached else None

    batch, tokens, length = jax.export.symbolic_shape("b, t, n")
    exported = jax.export.export(jax.jit(lambda *arguments: through(layers, *arguments)))(
        jax.ShapeDtypeStruct((batch, tokens, HIDDEN), np.float32),
        jax.ShapeDtypeStruct((1, tokens), np.int32),
        jax.eval_shape(lambda: caches(batch, 4 * length)),
    )
    loaded = quick_jit(jax.export.deserialize(exported.serialize()).call)
    results = loaded(X, POSITIONS, caches(2, 24))
    assert_close(outs(results), [expected_of(name, n) for n in numbers])
    assert isinstance(results[-1].shared, SharedKeys) == (name == "v4.1")
