"""One export with symbolic batch, queries and keys serves every size, in a new process."""

import pickle
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from numpy.testing import assert_array_equal

import jax_dsa
from tests.support import inputs, oracle, programs

K = 16
SIZES = [(1, 1, 1), (2, 5, 9), (3, 37, 700)]

LOADER = """
import pickle, sys
import jax, jax_dsa
exported, needs_handlers, calls = pickle.load(sys.stdin.buffer)
if needs_handlers:
    jax_dsa.ffi.register()
function = jax.export.deserialize(exported).call
pickle.dump(jax.device_get([function(*operands) for operands in calls]), sys.stdout.buffer)
"""


def model(implementation, q, keys, weights, ends):
    scorer = None if implementation == "native" else implementation
    scores = jax_dsa.indexer_scores(q, keys, weights, ends=ends, implementation=scorer)
    options = {"ends": ends, "order": "index", "implementation": implementation}
    return (
        jax_dsa.top_k(scores, K, **options),
        jax_dsa.indexer_top_k(q, keys, weights, K, memory_budget=200_000, **options),
    )


def operands_of(batch, rows, keys):
    ends = np.random.default_rng(0).integers(-1, keys + 2, (batch, rows), np.int32)
    return *inputs.exact_indexer((batch, rows), (batch, keys), 32, 128), ends


def exported(implementation, platforms=None):
    shapes = export.symbolic_args_specs(
        operands_of(2, 2, 2), ("b, t, ...", "b, n, ...", "b, t, ...", "b, t")
    )
    return export.export(
        jax.jit(partial(model, implementation)),
        platforms=platforms,
        disabled_checks=jax_dsa.EXPORT_DISABLED_CHECKS,
    )(*shapes)


def assert_right(results, operands):
    scores = oracle.indexer_scores(*operands[:3]).astype(np.float32)
    values, indices = oracle.top_k(scores, K, ends=operands[3], order="index")
    for result in results:
        assert_array_equal(result[0], values)
        assert_array_equal(result[1], indices)


def assert_runs_in_a_new_process(artifact):
    targets = programs.kernel_targets(artifact.mlir_module())
    calls = [operands_of(*size) for size in SIZES]
    needs_handlers = bool(targets - {programs.TRITON_TARGET})
    request = pickle.dumps((artifact.serialize(), needs_handlers, calls))
    done = subprocess.run([sys.executable, "-c", LOADER], input=request, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    for results, operands in zip(pickle.loads(done.stdout), calls, strict=True):
        assert_right(results, operands)


@pytest.mark.large
@pytest.mark.implementations("xla", "triton", "native", native_on_cpu=True)
def test_each_implementation(implementation):
    artifact = exported(implementation)
    targets = programs.kernel_targets(artifact.mlir_module())
    assert bool(targets) == (implementation != "xla")
    assert (targets == {programs.TRITON_TARGET}) == (implementation == "triton")
    assert_runs_in_a_new_process(artifact)


@pytest.mark.gpu
def test_one_artifact_runs_kernels_on_the_gpu_and_the_reference_on_the_cpu():
    artifact = exported(None, ("cuda", "cpu"))
    assert "jax_dsa_top_k_v1" in programs.kernel_targets(artifact.mlir_module())
    assert_runs_in_a_new_process(artifact)
    on_cpu = jax.device_put(operands_of(*SIZES[1]), jax.devices("cpu")[0])
    assert_right(artifact.call(*on_cpu), operands_of(*SIZES[1]))


def test_an_artifact_for_the_gpu_and_the_cpu_needs_no_gpu_to_make_or_to_run():
    artifact = exported(None, ("cuda", "cpu"))
    assert "jax_dsa_top_k_v1" in programs.kernel_targets(artifact.mlir_module())
    operands = operands_of(*SIZES[1])
    assert_right(export.deserialize(artifact.serialize()).call(*operands), operands)


def test_the_reference_exports_for_tpu():
    artifact = export.deserialize(exported(None, ("tpu",)).serialize())
    assert artifact.platforms == ("tpu",)
    assert not programs.kernel_targets(artifact.mlir_module())
    assert str(artifact.out_avals[-1].shape) == f"(b, t, {K})"


def test_a_gradient_exports():
    def total(q, keys, weights):
        return jax_dsa.top_k(jax_dsa.indexer_scores(q, keys, weights), 1)[0].sum()

    gradient = jax.jit(jax.grad(total, (0, 1, 2)))
    operands = inputs.exact_indexer((5,), (9,), formats=(jnp.float32,) * 2)
    shapes = export.symbolic_args_specs(operands, ("t, ...", "n, ...", "t, ..."))
    loaded = export.deserialize(export.export(gradient)(*shapes).serialize())
    jax.tree.map(assert_array_equal, loaded.call(*operands), gradient(*operands))
