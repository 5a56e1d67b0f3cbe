"""moe_gate under differentiation, vmap, sharding and export, and its kernel's compilation."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from jax_dsa import EXPORT_DISABLED_CHECKS, moe_gate
from tests.ops.moe_gate.test_moe_gate import ACTIVATIONS, exact_scores, exact_weights

pytestmark = pytest.mark.implementations("xla", "triton")

ROUTINGS = ("top_k", "hash")


def operands(routing, *rows, vocabulary=7):
    rng = np.random.default_rng(rows)
    logits = rng.normal(0, 2, (*rows, 40)).astype(np.float32)
    if routing == "top_k":
        return {"logits": logits, "bias": rng.normal(size=40).astype(np.float32)}
    return {
        "logits": logits,
        "token_ids": rng.integers(-1, vocabulary, rows, np.int32),
        "expert_table": rng.integers(-1, 40, (vocabulary, 3), np.int32),
    }


def gate_of(implementation, **options):
    return lambda arrays: moe_gate(**arrays, k=3, implementation=implementation, **options)


def assert_same(got, expected):
    for x, y in zip(got, expected, strict=True):
        assert_allclose(x, y, rtol=1e-5, atol=1e-7)


# Every implementation shares one derivative rule.
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_derivatives_match_finite_differences(routing, activation):
    arrays, rng = operands(routing, 6), np.random.default_rng(1)
    logits = arrays["logits"]
    direction = rng.normal(size=logits.shape).astype(np.float32)

    @jax.jit
    def derivatives():
        results = []
        for renormalize in (True, False):
            options = {"activation": activation, "scale": 2.5, "renormalize": renormalize}
            gate = gate_of(None, **options, return_scores=True)
            experts = gate(arrays)[1]

            def floats(x, gate=gate):
                return gate(arrays | {"logits": x})[::2]

            tangents = jax.jvp(floats, (logits,), (direction,))[1]
            (gradient,) = jax.vjp(jax.checkpoint(floats), logits)[1](tangents)
            results.append((experts, tangents, gradient))
        return results

    ahead, behind = (logits + step * direction.astype(np.float64) for step in (1e-6, -1e-6))
    d_scores = (exact_scores(ahead, activation) - exact_scores(behind, activation)) / 2e-6
    for renormalize, (experts, tangents, gradient) in zip(
        (True, False), derivatives(), strict=True
    ):
        after, before = (
            exact_weights(x, experts, activation, 2.5, renormalize) for x in (ahead, behind)
        )
        assert_allclose(tangents[0], (after - before) / 2e-6, rtol=1e-4, atol=2e-6)
        assert_allclose(tangents[1], d_scores, rtol=1e-4, atol=2e-6)
        # Reverse mode is the transpose: <J^T J v, v> = <J v, J v>.
        assert_allclose(np.vdot(gradient, direction), sum(np.vdot(t, t) for t in tangents), 1e-4)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_are_finite_at_the_extremes(activation, dtype):
    most = float(jnp.finfo(dtype).max)
    levels = np.array([-most, -1e4, -200, -104, -92, -88, -46, -20, 0, 20, 89, 1e4, most])
    logits = (
        np.stack(np.meshgrid(levels, levels[::3], levels[::4]), -1).reshape(-1, 3).astype(dtype)
    )

    def loss(logits):
        gate = gate_of(None, activation=activation, return_scores=True)
        weights, _, scores = gate({"logits": logits})
        return (weights @ jnp.array([1, -2, 3], dtype)).sum() + scores.sum(), weights

    gradient, weights = jax.jit(jax.grad(loss, has_aux=True))(logits)
    assert np.isfinite(gradient).all() and np.isfinite(weights).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_padding_gets_no_gradient(activation):
    def loss(logits):
        table = {"token_ids": np.array([0, -1]), "expert_table": np.array([[2, -1, 1]])}
        weights, _ = gate_of(None, activation=activation)({"logits": logits} | table)
        return weights[:, 0].sum()

    gradient = jax.jit(jax.grad(loss))(np.float32([[0, 1, 2], [np.nan] * 3]))
    assert gradient[0, 2] > 0 and np.isfinite(gradient).all()
    assert_array_equal(gradient[1], 0)


def test_bias_gets_no_gradient():
    loss = jax.grad(lambda arrays: gate_of(None)(arrays)[0][:, 0].sum())
    gradients = jax.jit(loss)(operands("top_k", 4))
    assert gradients["logits"].any() and not gradients["bias"].any()


@pytest.mark.parametrize("mapped", ["bias", "token_ids", "expert_table"])
def test_vmap_and_scan(implementation, mapped):
    arrays = operands("top_k" if mapped == "bias" else "hash", 5)
    stacked = np.stack([np.roll(arrays[mapped], shift, 0) for shift in range(3)])
    gate = jax.jit(lambda x: gate_of(implementation)(arrays | {mapped: x}))
    expected = [np.stack(each) for each in zip(*map(gate, stacked), strict=True)]
    assert_same(jax.vmap(gate)(stacked), expected)
    assert_same(jax.lax.map(gate, stacked), expected)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("style", ["auto", "explicit", "shard_map"])
def test_sharded_tokens_need_no_collective(implementation, routing, style):
    if implementation != "xla" and jax.default_backend() == "cpu":
        pytest.skip("the interpreter runs on one device")
    axis_type = AxisType.Auto if style == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((jax.device_count(),), ("tokens",), (axis_type,))
    arrays = operands(routing, 16, 2)
    specs = {name: P("tokens") if name in ("logits", "token_ids") else P() for name in arrays}

    def with_gradient(arrays):
        def loss(logits):
            weights, experts = gate_of(implementation)(arrays | {"logits": logits})
            return (weights**2).sum(), (weights, experts)

        gradient, results = jax.grad(loss, has_aux=True)(arrays["logits"])
        return (*results, gradient)

    expected = jax.jit(with_gradient)(arrays)
    function = with_gradient
    if style == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=P("tokens"))
    placed = {
        name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in arrays.items()
    }
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(placed).compile()
        assert_same(compiled(placed), expected)
    assert not re.search("all-gather|all-reduce|all-to-all|collective-", compiled.as_text())


def export_symbolic(routing, implementation, platform):
    batch, tokens, vocabulary = jax.export.symbolic_shape("b, t, v")
    shapes = {
        "logits": (batch, tokens, 40),
        "bias": (40,),
        "token_ids": (batch, tokens),
        "expert_table": (vocabulary, 3),
    }
    types = {n: jax.ShapeDtypeStruct(shapes[n], x.dtype) for n, x in operands(routing, 1).items()}
    gate = jax.jit(gate_of(implementation, return_scores=routing == "top_k"))
    options = {"platforms": [platform], "disabled_checks": EXPORT_DISABLED_CHECKS}
    return gate, jax.export.export(gate, **options)(types)


@pytest.mark.large  # The interpreter's callback cannot be exported.
@pytest.mark.parametrize("routing", ROUTINGS)
def test_one_export_serves_every_size(implementation, routing):
    platform = "cuda" if jax.default_backend() == "gpu" else "cpu"
    gate, exported = export_symbolic(routing, implementation, platform)
    assert ("triton_kernel_call" in exported.mlir_module()) == (implementation == "triton")
    loaded = jax.export.deserialize(exported.serialize())
    for batch, tokens, vocabulary in (1, 1, 1), (3, 7, 9), (2, 40_001, 100):
        arrays = operands(routing, batch, tokens, vocabulary=vocabulary)
        assert_same(loaded.call(arrays), gate(arrays))


@pytest.mark.parametrize("routing", ROUTINGS)
def test_reference_exports_for_tpu(routing):
    assert "triton" not in export_symbolic(routing, None, "tpu")[1].mlir_module()


@pytest.fixture
def compiler():
    pytest.importorskip("jax_triton")
    pytest.importorskip("jax_cuda13_plugin")


def lower_for_gpu(arrays, k=3, **options):
    gate = jax.jit(lambda arrays: moe_gate(**arrays, k=k, **options))
    return gate.trace(arrays).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("routing", ROUTINGS)
def test_kernel_compiles_and_is_the_default(compiler, routing):
    assert "triton_kernel_call" in export_symbolic(routing, None, "cuda")[1].mlir_module()
    for activation in ACTIVATIONS:
        assert "triton_kernel_call" in lower_for_gpu(operands(routing, 1), activation=activation)


def test_kernel_compiles_with_groups_and_the_largest_k(compiler):
    arrays = {"logits": jnp.zeros((9, 150), jnp.float16), "bias": jnp.zeros(150)}
    assert "triton_kernel_call" in lower_for_gpu(arrays, 64, num_groups=3, top_groups=2)


def test_sizes_beyond_the_kernel_take_the_reference(compiler):
    arrays = {"logits": jnp.zeros((2, 1025))}
    assert "triton_kernel_call" not in lower_for_gpu(arrays)
    with pytest.raises(ValueError, match="experts must be at most 1024, got 1025"):
        lower_for_gpu(arrays, implementation="triton")
