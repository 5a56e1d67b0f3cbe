"""Which route a call takes, and what it says when it cannot have one."""

import importlib
import os
import pkgutil
import re
import subprocess
import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import jax_dsa
from jax_dsa._core import gpu, routes
from jax_dsa._core.row_op import RowOp
from jax_dsa._ops.catalog import OPS
from jax_dsa.kernels.common import toolchain
from tests.support import every_op
from tests.support.programs import TRITON_TARGET, gpu_targets, kernel_targets

TOP_K, SCORER, FUSED = "jax_dsa_top_k_v1", "jax_dsa_indexer_scores_v1", "jax_dsa_indexer_top_k_v1"
PTXAS = "Cuda compilation tools, release 13.0, V13.0.88"
SCORES = jax.ShapeDtypeStruct((4, 9000), jnp.float32)


def indexer_shapes(queries, heads):
    q, keys, weights = (
        jax.ShapeDtypeStruct(shape, jnp.float32)
        for shape in [(queries, heads, 128), (8192, 128), (queries, heads)]
    )
    return *(jax.eval_shape(jax_dsa.quantize_fp8, x) for x in (q, keys)), weights


@pytest.fixture
def new_process():
    """Forgets what a process finds out only once."""

    def forget():
        routes._warn_once.cache_clear()
        toolchain._fault.cache_clear()
        jax.clear_caches()

    forget()
    yield
    forget()


@pytest.fixture
def with_a_broken_triton(monkeypatch, new_process):
    def fail(**_):
        raise AttributeError("a version that does not fit")

    monkeypatch.setattr(pytest.importorskip("jax_triton"), "triton_call", fail)


@pytest.fixture
def without_triton(monkeypatch, new_process):
    monkeypatch.setitem(sys.modules, "jax_triton", None)


def test_importing_is_light():
    check = """
import sys, jax_dsa
from jax._src import xla_bridge
assert not {"flax", "triton", "jax_triton"} & set(sys.modules)
assert not xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_cpu_gets_the_reference():
    select = jax.jit(partial(jax_dsa.indexer_top_k, k=8))
    assert not kernel_targets(select.lower(*indexer_shapes(4096, 64)).as_text())


@pytest.mark.parametrize(
    ("queries", "heads", "k", "expected"),
    [
        (4096, 64, 2048, {FUSED}),
        (4096, 32, 512, {FUSED}),
        (4096, 12, 2048, {FUSED}),
        (4096, 32, 2049, {SCORER, TOP_K}),
        (100, 64, 2048, {SCORER, TOP_K}),
        (4096, 80, 512, {TRITON_TARGET, TOP_K}),
        (4096, 64, 5000, set()),
    ],
)
@pytest.mark.quick
def test_a_gpu_gets_the_fastest_kernels_that_take_the_call(queries, heads, k, expected):
    if not expected & {FUSED, SCORER}:
        pytest.importorskip("jax_triton")
    select = partial(jax_dsa.indexer_top_k, k=k)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert gpu_targets(select, *indexer_shapes(queries, heads)) == expected


def test_a_missing_package_warns_once_and_names_the_cure(without_triton):
    with pytest.warns(RuntimeWarning, match=r"slower.*pip install '\.\[cuda\]'") as caught:
        for queries in (8, 16):
            assert not gpu_targets(jax_dsa.indexer_scores, *indexer_shapes(queries, 80))
    assert len(caught) == 1


def test_a_named_implementation_raises_when_it_is_not_installed(without_triton):
    with pytest.raises(RuntimeError, match=r"implementation='triton'.*pip install"):
        gpu_targets(partial(jax_dsa.top_k, k=8, implementation="triton"), SCORES)


def test_versions_that_fail_count_as_not_installed(with_a_broken_triton):
    cause = r"fail with jax .*triton 3.*a version that does not fit.*pip install '\.\[cuda\]'"
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        for queries in (8, 16):
            assert not gpu_targets(jax_dsa.indexer_scores, *indexer_shapes(queries, 80))
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=cause):
        gpu_targets(partial(jax_dsa.top_k, k=8, implementation="triton"), SCORES)


@pytest.mark.gpu
def test_a_ptxas_that_fails_counts_as_not_installed(tmp_path):
    ptxas = tmp_path / "bin" / "ptxas"
    ptxas.parent.mkdir()
    ptxas.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "{PTXAS}" && exit\nexit 1\n')
    ptxas.chmod(0o755)
    check = "from jax_dsa.kernels.common.toolchain import require_triton; require_triton()"
    environment = os.environ | {"PATH": f"{ptxas.parent}:{os.environ['PATH']}"}
    done = subprocess.run([sys.executable, "-c", check], env=environment, capture_output=True)
    assert re.search(r"(?s)Unavailable: Triton kernels fail.*ptxas", done.stderr.decode())


def test_a_named_implementation_raises_on_another_platform():
    with pytest.raises(ValueError, match="runs on NVIDIA GPUs from Ampere on, not on cpu"):
        jax_dsa.top_k(jnp.ones(5), 2, implementation="triton")


def test_a_named_implementation_raises_past_its_limits():
    with pytest.raises(ValueError, match=r"k must be at most 4096.*got 5000"):
        gpu_targets(partial(jax_dsa.top_k, k=5000, implementation="native"), SCORES)
    with pytest.raises(ValueError, match=r"up to 64 heads of 128 channels, got 80 of 128"):
        scores = partial(jax_dsa.indexer_scores, implementation="native")
        gpu_targets(scores, *indexer_shapes(8, 80))


def test_a_named_implementation_gives_the_reason_of_each_of_its_routes():
    select = partial(jax_dsa.indexer_top_k, k=8, implementation="native")
    reasons = (
        r"Not hopper_fused: .*Not hopper_decode: .*got 64\. .*Not triton\+cuda: .*got 200 of 128$"
    )
    with pytest.raises(ValueError, match=reasons):
        gpu_targets(select, *indexer_shapes(64, 200))


def test_the_log_says_which_route_a_call_took_and_why(caplog, new_process):
    with caplog.at_level("DEBUG", "jax_dsa"):
        gpu_targets(partial(jax_dsa.indexer_top_k, k=4096), *indexer_shapes(4096, 32))
    assert caplog.messages == [
        "indexer_top_k on cuda (compute capability 9.0): implementation native, "
        "route hopper_prefill+cuda. "
        "Not hopper_fused: k must be at most 2048, got 4096. "
        "Not hopper_decode: a decode step has at most 8 queries, got 4096"
    ]


@pytest.mark.parametrize(("capability", "route"), [(75, "reference"), (100, "triton+cuda")])
def test_a_route_is_taken_only_on_its_targets(capability, route, caplog, monkeypatch, new_process):
    if route != "reference":
        pytest.importorskip("jax_triton")
    monkeypatch.setattr(gpu, "_ASSUMED_CAPABILITY", capability)
    with caplog.at_level("DEBUG", "jax_dsa"):
        gpu_targets(partial(jax_dsa.indexer_top_k, k=512), *indexer_shapes(4096, 32))
    assert caplog.records[-1].route == route
    assert "Not hopper_fused: it runs on Hopper GPUs, not on cuda" in caplog.messages[-1]


def test_the_catalog_lists_every_table_of_routes():
    folders = (each.name for each in pkgutil.iter_modules(jax_dsa._ops.__path__) if each.ispkg)
    modules = (importlib.import_module(f"jax_dsa._ops.{folder}.routes") for folder in folders)
    declared = {x.name for each in modules for x in vars(each).values() if isinstance(x, RowOp)}
    assert declared == {op.name for op in OPS}


def test_the_catalog_lists_every_op_that_is_lowered(caplog, new_process):
    with caplog.at_level("DEBUG", "jax_dsa"):
        for name in every_op.CALLS:
            run, axes = every_op.call(name)
            jax.jit(run).trace(every_op.operands(axes)).lower(lowering_platforms=("tpu",))
    taken = {(record.op, record.route) for record in caplog.records}
    assert taken == {(op.name, "reference") for op in OPS}


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_each_route_has_its_own_name_and_says_what_it_takes(op):
    assert len({route.name for route in op.routes}) == len(op.routes)
    assert all(route.takes.endswith(".") for route in op.routes)
