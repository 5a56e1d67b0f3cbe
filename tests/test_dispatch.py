"""Which implementation a call gets, and what it says when it cannot have one."""

import os
import re
import subprocess
import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import jax_dsa
from jax_dsa._row_op import implementations
from jax_dsa.kernels import toolchain
from tests.programs import TRITON_TARGET, gpu_targets, kernel_targets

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
        implementations._warn_once.cache_clear()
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
        (4096, 32, 513, {SCORER, TOP_K}),
        (100, 64, 2048, {SCORER, TOP_K}),
        (4096, 16, 512, {TRITON_TARGET, TOP_K}),
        (4096, 64, 5000, set()),
    ],
)
def test_a_gpu_gets_the_fastest_kernels_that_take_the_call(queries, heads, k, expected):
    if not expected & {FUSED, SCORER}:
        pytest.importorskip("jax_triton")
    select = partial(jax_dsa.indexer_top_k, k=k)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert gpu_targets(select, *indexer_shapes(queries, heads)) == expected


def test_a_missing_package_warns_once_and_names_the_cure(without_triton):
    with pytest.warns(RuntimeWarning, match=r"slower.*pip install '\.\[cuda\]'") as caught:
        for queries in (8, 16):
            assert not gpu_targets(jax_dsa.indexer_scores, *indexer_shapes(queries, 16))
    assert len(caught) == 1


def test_a_named_implementation_raises_when_it_is_not_installed(without_triton):
    with pytest.raises(RuntimeError, match=r"implementation='triton'.*pip install"):
        gpu_targets(partial(jax_dsa.top_k, k=8, implementation="triton"), SCORES)


def test_versions_that_fail_count_as_not_installed(with_a_broken_triton):
    cause = r"fail with jax .*triton 3.*a version that does not fit.*pip install '\.\[cuda\]'"
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        for queries in (8, 16):
            assert not gpu_targets(jax_dsa.indexer_scores, *indexer_shapes(queries, 16))
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=cause):
        gpu_targets(partial(jax_dsa.top_k, k=8, implementation="triton"), SCORES)


@pytest.mark.gpu
def test_a_ptxas_that_fails_counts_as_not_installed(tmp_path):
    ptxas = tmp_path / "bin" / "ptxas"
    ptxas.parent.mkdir()
    ptxas.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "{PTXAS}" && exit\nexit 1\n')
    ptxas.chmod(0o755)
    check = "from jax_dsa.kernels import require_triton; require_triton('cuda')"
    environment = os.environ | {"PATH": f"{ptxas.parent}:{os.environ['PATH']}"}
    done = subprocess.run([sys.executable, "-c", check], env=environment, capture_output=True)
    assert re.search(r"(?s)Unavailable: Triton kernels fail.*ptxas", done.stderr.decode())


def test_a_named_implementation_raises_on_another_platform():
    with pytest.raises(ValueError, match="runs on NVIDIA GPUs, not on cpu"):
        jax_dsa.top_k(jnp.ones(5), 2, implementation="triton")


def test_a_named_implementation_raises_past_its_limits():
    with pytest.raises(ValueError, match=r"k must be at most 4096.*got 5000"):
        gpu_targets(partial(jax_dsa.top_k, k=5000, implementation="native"), SCORES)
    with pytest.raises(ValueError, match=r"32 or 64 heads of 128 channels, got 16 of 128"):
        scores = partial(jax_dsa.indexer_scores, implementation="native")
        gpu_targets(scores, *indexer_shapes(8, 16))
