"""The collectives that both attention layers compile to, for each way to split a model."""

import re
from functools import cache as memoized

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_dsa.nnx import Indexer, SparseAttention
from tests.compatibility.compiling import quick_jit
from tests.nnx.compressed_models import model
from tests.support import programs
from tests.support.layers import ATTENTION, PLAIN, RANK, assert_close, build, normal

TOKENS = 20  # No parameter has an axis of this size.
ZIGZAG = np.arange(TOKENS).reshape(4, 5)[[0, 3, 1, 2]].ravel()
IDS = np.int32([[5] * 13 + [2] * 7, [1] * 18 + [0] * 2])[:, ZIGZAG]
POSITIONS = np.int32([np.r_[:13, :7], np.r_[:TOKENS]])[:, ZIGZAG]
FSDP = {"hidden": "data", "rank": "data"}

both_layers = pytest.mark.parametrize("name", ["v3.2", "v4"])
axis_types = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


@memoized
def layer_of(name):
    return build(SparseAttention, ATTENTION, PLAIN) if name == "v3.2" else model(name).layers[1]


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("model", "data"), (kind, kind))


def abstract(layer, sharding):
    configs = layer.config, layer.indexer and layer.indexer.config
    return nnx.eval_shape(lambda: type(layer)(*configs, sharding=sharding, rngs=nnx.Rngs(0)))


def split_copy(layer, mesh, sharding):
    leaves, tree = jax.tree.flatten(abstract(layer, sharding))
    shardings = [NamedSharding(mesh, getattr(x.sharding, "spec", P())) for x in leaves]
    return tree.unflatten(jax.device_put(jax.tree.leaves(layer), shardings))


def compiled(f, *arguments):
    """The result, and the shapes of the arrays that each kind of collective returns."""
    program, moved = quick_jit(f).lower(*arguments).compile(), {}
    pattern = rf"= (\(.*?\)|\S+) ({'|'.join(programs.COLLECTIVES)})\("
    for types, name in re.findall(pattern, program.as_text()):
        shapes = re.findall(r"\[([\d,]+)\]", types)
        moved.setdefault(name, []).extend(tuple(map(int, s.split(","))) for s in shapes)
    return program(*arguments), moved


def training_step(layer, x, positions, ids):
    def loss(layer):
        result = layer(x, positions, segment_ids=ids, with_loss=True)
        return (result.out**2).sum() + result.indexer_loss.sum(), (result.out, result.indexer_loss)

    return jax.grad(loss, has_aux=True)(layer)


def batch_for(layer):
    return normal(2, TOKENS, layer.config.hidden_size), POSITIONS, IDS


@memoized
def expected_step(name):
    return quick_jit(training_step)(layer_of(name), *batch_for(layer_of(name)))


def collectives_of_a_step(name, kind, rows, sharding):
    layer, expected = layer_of(name), expected_step(name)
    with jax.set_mesh(mesh := mesh_of(kind)):
        batch = jax.device_put(batch_for(layer), rows)
        got, moved = compiled(training_step, split_copy(layer, mesh, sharding), *batch)
    assert_close(got, expected)
    return moved


@both_layers
@axis_types
def test_zigzag_gathers_only_what_keys_are_made_from(name, kind):
    moved = collectives_of_a_step(name, kind, P("data", "model"), None)
    assert moved.keys() == {"all-gather", "all-reduce"}  # The sums are those of the gradients.
    # The latents and index keys, or the window's keys and two compressors' values and gates.
    widths = [32, 48] if name == "v3.2" else [32, 64, 64, 64, 64]
    assert sorted(moved["all-gather"]) == [(1, TOKENS)] * 2 + [(1, TOKENS, n) for n in widths]


@both_layers
@axis_types
def test_fsdp_moves_only_parameters_and_their_gradients(name, kind):
    moved = collectives_of_a_step(name, kind, P("data"), FSDP)
    assert "all-gather" in moved
    assert not any(TOKENS in shape for shapes in moved.values() for shape in shapes)


@pytest.mark.parametrize(
    "roles", [FSDP, FSDP | {"heads": "data"}, {"hidden": "data", "rank": "model"}]
)
def test_every_matrix_is_split(roles):
    layers = layer_of("v3.2"), *model("v4").layers, *model("v4.1").layers
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        matrices = [x for layer in layers for x in jax.tree.leaves(abstract(layer, roles))]
    assert all(any(x.sharding.spec) for x in matrices if x.ndim == 2)


def test_roles_that_share_a_mesh_axis_take_it_in_turn():
    roles = {"heads": "model", "hidden": ("model", "data"), "rank": "data"}
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        layer = abstract(layer_of("v3.2"), roles)
    assert layer.q_a_proj.kernel.sharding.spec == P(("model", "data"), None)
    assert layer.q_b_proj.kernel.sharding.spec == P("data", "model")
    assert layer.o_proj.kernel.sharding.spec == P("model", "data")


@both_layers
@axis_types
def test_with_split_heads_the_loss_is_summed_and_nothing_is_gathered(name, kind):
    def losses(layer, x):
        def loss(indexer, dense):
            own = nnx.clone(layer)
            own.indexer = indexer
            return own(x, dense=dense, with_loss=True).indexer_loss.sum()

        return [jax.value_and_grad(loss)(layer.indexer, dense) for dense in (False, True)]

    layer = layer_of(name)
    x = normal(2, TOKENS, layer.config.hidden_size)
    if name not in (known := losses_on_one_device):
        known[name] = quick_jit(losses)(layer, x)
    with jax.set_mesh(mesh := mesh_of(kind)):
        placed = split_copy(layer, mesh, {"heads": "model"}), jax.device_put(x, P("data"))
        got, moved = compiled(losses, *placed)
    assert moved.keys() == {"all-reduce"}
    assert_close(got, known[name])


losses_on_one_device = {}

# Each of two devices has two rows, six pages and the state of three sequences.
TABLE, SEQUENCES = np.int32([[3, 0], [1, 5], [3, 4], [-1, -1]]), np.int32([2, 0, 2, -1])


def prefill(layer, x, cache, table, sequences, **keywords):
    if not isinstance(layer, SparseAttention):
        keywords["sequences"] = sequences
    inputs = (x, x[..., :RANK]) if isinstance(layer, Indexer) else (x,)
    result = layer(*inputs, np.arange(x.shape[1])[None], cache=cache, page_table=table, **keywords)
    return result[0], result.cache


def pool_of(layer):
    if isinstance(layer, SparseAttention):
        return layer.init_cache(12, 4)
    return layer.init_cache(12, 4, sequences=6)


@memoized
def expected_prefill(name):
    """The same pages and sequences, by their numbers among those of all the devices."""
    layer, device = layer_of(name), np.int32([0, 0, 1, 0])
    x, paging = (
        normal(4, 8, layer.config.hidden_size),
        (TABLE + 6 * device[:, None], SEQUENCES + 3 * device),
    )
    return x, quick_jit(prefill)(layer, x, pool_of(layer), *paging)


@both_layers
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_each_device_reads_and_writes_its_own_pages(name, mode):
    def step(*arguments):
        return prefill(*arguments, page_axis="data")

    layer, (x, expected) = layer_of(name), expected_prefill(name)
    sharding = {"heads": "model"}
    if mode == "shard_map":
        step = jax.shard_map(step, in_specs=(P(), *[P("data")] * 4), out_specs=P("data"))
        sharding = None
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit if mode == "explicit" else AxisType.Auto)):
        arguments = jax.device_put((x, pool_of(layer), TABLE, SEQUENCES), P("data"))
        got, moved = compiled(step, split_copy(layer, mesh, sharding), *arguments)
    assert moved == ({"all-reduce": [(2, *x.shape[1:])]} if sharding else {})
    assert_close(got, expected)
