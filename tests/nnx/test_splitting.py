"""The collectives that both attention layers compile to, for each way to split a model."""

import re
from functools import cache as memoized
from functools import partial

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

# XLA moves whichever operand is smaller, so activations must outweigh the matrices, as they do in
# training. No parameter has an axis of this size.
TOKENS = 140
ZIGZAG = np.arange(TOKENS).reshape(4, -1)[[0, 3, 1, 2]].ravel()
IDS = np.int32([[5] * 93 + [2] * 47, [1] * 138 + [0] * 2])[:, ZIGZAG]
POSITIONS = np.int32([np.r_[:93, :47], np.r_[:TOKENS]])[:, ZIGZAG]
FSDP = {"hidden": "data", "rank": "data"}
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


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


def training_step(layer, x, positions, ids, dense=False):
    def loss(layer):
        result = layer(x, positions, segment_ids=ids, dense=dense, with_loss=True)
        total = result.indexer_loss.sum() + (0 if dense else (result.out**2).sum())
        return total, (result.out, result.indexer_loss)

    return jax.grad(loss, has_aux=True)(layer)


def batch_for(layer):
    return normal(2, TOKENS, layer.config.hidden_size), POSITIONS, IDS


@memoized
def expected_step(name, dense):
    layer = layer_of(name)
    return quick_jit(partial(training_step, dense=dense))(layer, *batch_for(layer))


def collectives_of_a_step(name, kind, rows, sharding, dense=False):
    layer, step = layer_of(name), partial(training_step, dense=dense)
    with jax.set_mesh(mesh := mesh_of(kind)):
        batch = jax.device_put(batch_for(layer), rows)
        got, moved = compiled(step, split_copy(layer, mesh, sharding), *batch)
    assert_close(got, expected_step(name, dense))
    return moved


@pytest.mark.parametrize("name, kind", [("v3.2", EXPLICIT), ("v4", AUTO)], ids=str)
def test_zigzag_gathers_only_what_keys_are_made_from(name, kind):
    moved = collectives_of_a_step(name, kind, P("data", "model"), None)
    assert moved.keys() == {"all-gather", "all-reduce"}  # The sums are those of the gradients.
    # The latents and index keys, or the window's keys and two compressors' values and gates.
    widths = [32, 48] if name == "v3.2" else [32, 64, 64, 64, 64]
    assert sorted(moved["all-gather"]) == [(1, TOKENS)] * 2 + [(1, TOKENS, n) for n in widths]


@pytest.mark.parametrize("name, kind", [("v3.2", AUTO), ("v4", EXPLICIT)], ids=str)
def test_fsdp_gathers_each_matrix_once_and_moves_no_activation(name, kind):
    moved = collectives_of_a_step(name, kind, P("data"), FSDP)
    assert moved.keys() == {"all-gather", "all-reduce"}
    matrices = [x.shape for x in jax.tree.leaves(layer_of(name)) if x.ndim == 2]
    assert sorted(moved["all-gather"]) == sorted(matrices)
    assert not any(TOKENS in shape for shape in moved["all-reduce"])


@pytest.mark.parametrize(
    "name, kind, dense",
    [("v3.2", AUTO, False), ("v3.2", EXPLICIT, True), ("v4", EXPLICIT, False), ("v4", AUTO, True)],
    ids=str,
)
def test_with_split_heads_the_loss_is_summed_and_no_head_is_gathered(name, kind, dense):
    moved = collectives_of_a_step(name, kind, P("data"), {"heads": "model"}, dense)
    # Every device holds all of V4's sinks, so it needs all of their gradient: a number a head.
    assert sum(map(np.prod, moved.pop("all-gather", []))) in (0, layer_of(name).config.heads)
    assert moved.keys() == {"all-reduce"}


@pytest.mark.parametrize(
    "roles", [FSDP, FSDP | {"heads": "data"}, {"hidden": "data", "rank": "model"}]
)
def test_every_matrix_is_split(roles):
    layers = layer_of("v3.2"), *model("v4").layers, *model("v4.1").layers
    with jax.set_mesh(mesh_of(EXPLICIT)):
        matrices = [x for layer in layers for x in jax.tree.leaves(abstract(layer, roles))]
    assert all(any(x.sharding.spec) for x in matrices if x.ndim == 2)


def test_roles_that_share_a_mesh_axis_take_it_in_turn():
    roles = {"heads": "model", "hidden": ("model", "data"), "rank": "data"}
    with jax.set_mesh(mesh_of(EXPLICIT)):
        layer = abstract(layer_of("v3.2"), roles)
    assert layer.q_a_proj.kernel.sharding.spec == P(("model", "data"), None)
    assert layer.q_b_proj.kernel.sharding.spec == P("data", "model")
    assert layer.o_proj.kernel.sharding.spec == P("model", "data")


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


@pytest.mark.parametrize("name", ["v3.2", "v4"])
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_each_device_reads_and_writes_its_own_pages(name, mode):
    def step(*arguments):
        return prefill(*arguments, page_axis="data")

    layer, (x, expected) = layer_of(name), expected_prefill(name)
    sharding = {"heads": "model"}
    if mode == "shard_map":
        step = jax.shard_map(step, in_specs=(P(), *[P("data")] * 4), out_specs=P("data"))
        sharding = None
    with jax.set_mesh(mesh := mesh_of(EXPLICIT if mode == "explicit" else AUTO)):
        arguments = jax.device_put((x, pool_of(layer), TABLE, SEQUENCES), P("data"))
        got, moved = compiled(step, split_copy(layer, mesh, sharding), *arguments)
    assert moved == ({"all-reduce": [(2, *x.shape[1:])]} if sharding else {})
    assert_close(got, expected)
