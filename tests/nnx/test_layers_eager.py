"""A second eager call with the same shapes compiles nothing."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_dsa.nnx import Indexer, Router, RouterConfig, SparseAttention
from tests.support.layers import ATTENTION, COMPRESSED, HIDDEN, INDEXER, RANK, build, normal

X, POSITIONS = normal(2, 8, HIDDEN), np.tile(np.arange(8, dtype=np.int32), (2, 1))
TABLE = np.int32([[0], [1]])


def assert_compiles_once(run, caplog):
    run()
    with jax.log_compiles():
        run()
        assert [line for line in caplog.messages if line.startswith("Compiling")] == []
        jax.jit(lambda: 0)()
        assert any(line.startswith("Compiling") for line in caplog.messages), "it must be seen"


def test_attention(caplog, monkeypatch):
    layer = build(SparseAttention, ATTENTION, INDEXER)

    def run():
        layer(X, POSITIONS, with_loss=True)
        layer(X, POSITIONS, dense=True)
        layer(X, POSITIONS, cache=layer.init_cache(2, 8))
        layer(X, POSITIONS, cache=layer.init_cache(2, 8), page_table=TABLE)

    assert_compiles_once(run, caplog)


def test_a_router(caplog):
    router = build(Router, RouterConfig(hidden_size=HIDDEN, experts=4, k=2))
    assert_compiles_once(lambda: router(X), caplog)


@pytest.mark.parametrize("explicit", [False, True])
def test_compressed_keys(caplog, explicit):
    layer = build(Indexer, COMPRESSED)

    def run(layer, x, positions, table, rows):
        layer(x, x[..., :RANK], positions, cache=rows)
        layer(x, x[..., :RANK], positions, cache=layer.init_cache(2, 2), page_table=table)

    batch = X, POSITIONS, TABLE, layer.init_cache(2, 2)
    if not explicit:
        return assert_compiles_once(lambda: run(layer, *batch), caplog)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,))):
        layer, batch = jax.device_put(layer, P()), jax.device_put(batch, P("data"))
        assert_compiles_once(lambda: run(layer, *batch), caplog)
