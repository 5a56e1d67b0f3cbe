"""moe_gate against a float64 oracle. The choice of experts is checked with no tolerance."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jax_dsa import moe_gate

pytestmark = pytest.mark.implementations("xla", "triton")

ACTIVATIONS = ("softmax", "sigmoid", "sqrt_softplus")
DTYPES = ("float32", "bfloat16", "float16")
# The fast exponential's error grows with its argument; narrower weights are rounded once more.
TOLERANCE = {"float32": 2e-5, "bfloat16": 2**-8 + 2e-5, "float16": 2**-11 + 2e-5}


def exact_scores(logits, activation):
    x = np.asarray(logits, np.float64)
    with np.errstate(all="ignore"):
        if activation == "softmax":
            e = np.exp(x - x.max(-1, keepdims=True))
            return e / e.sum(-1, keepdims=True)
        return 1 / (1 + np.exp(-x)) if activation == "sigmoid" else np.sqrt(np.logaddexp(x, 0))


def exact_weights(logits, experts, activation, scale=1.0, renormalize=None):
    experts = np.asarray(experts)
    weights = np.take_along_axis(exact_scores(logits, activation), experts, -1)
    weights = np.where(experts < 0, 0, weights)
    if activation != "softmax" if renormalize is None else renormalize:
        with np.errstate(invalid="ignore"):
            weights = weights / (weights.sum(-1, keepdims=True) + 1e-20)
    return np.where(experts < 0, 0, weights * scale)


def best_first(values):
    return np.lexsort((-np.where(np.isnan(values), 0, values), ~np.isnan(values)))


def exact_choice(scores, k, bias=None, num_groups=1, top_groups=1):
    chosen = []
    with np.errstate(invalid="ignore"):
        for merit in np.asarray(scores) + (np.float32(0) if bias is None else bias):
            groups = merit.reshape(num_groups, -1)
            leaders = np.take_along_axis(groups, best_first(groups), 1)
            kept = best_first(leaders[:, : 1 if bias is None else 2].sum(1))[:top_groups]
            order = best_first(merit)
            chosen.append(order[np.isin(order // groups.shape[1], kept)][:k])
    return chosen


def check(implementation, logits, k, *, bias=None, expected=None, also_bare=False, **options):
    """Checks all three results and, with `also_bare`, the call that leaves out the scores."""
    gate = functools.partial(moe_gate, k=k, bias=bias, implementation=implementation, **options)
    weights, experts, scores = jax.jit(functools.partial(gate, return_scores=True))(logits)
    assert (weights.dtype, experts.dtype, scores.dtype) == (logits.dtype, jnp.int32, jnp.float32)
    activation = options.get("activation", "sqrt_softplus")
    assert_allclose(scores, exact_scores(logits, activation), TOLERANCE["float32"], 2e-38)
    if expected is None:
        groups = {name: options[name] for name in options if name.endswith("_groups")}
        expected = exact_choice(scores, k, bias, **groups)
    scale, renormalize = options.get("scale", 1), options.get("renormalize")
    exact = exact_weights(logits, expected, activation, scale, renormalize)
    underflow = 1e-7 if logits.dtype == jnp.float16 else 1e-17
    for w, e in [(weights, experts), *([jax.jit(gate)(logits)] if also_bare else [])]:
        assert_array_equal(e, expected)
        assert_allclose(np.asarray(w, np.float64), exact, TOLERANCE[logits.dtype.name], underflow)
    return np.asarray(experts)


def random_logits(rng, tokens, experts, dtype="float32"):
    """Rows of several spreads, so that the winners of some are close and of others far apart."""
    spread = np.repeat(rng.choice([0.01, 1, 8], tokens), 4)[:tokens, None]
    return (rng.normal(size=(tokens, experts)) * spread).astype(jnp.dtype(dtype))


# Every pair of experts and k, over which every activation meets every dtype and every scale.
GRID = [
    (experts, k, ACTIVATIONS[i % 3], DTYPES[i // 3 % 3], (0.5, 1, 2.5)[(i + i // 9) % 3])
    for i, (experts, k) in enumerate(itertools.product((64, 128, 256, 384, 512), (1, 4, 6, 8, 64)))
]
ODD_SIZES = [
    (1, 1, "sqrt_softplus", "float32", 1),
    (3, 3, "softmax", "bfloat16", 1),
    (33, 33, "sigmoid", "float16", 2.5),
    (97, 5, "sqrt_softplus", "bfloat16", 1.5),
    (1000, 17, "sigmoid", "float32", 1),
    (1024, 64, "sqrt_softplus", "bfloat16", 1),
]
GROUPINGS = [
    (256, 8, 8, 4, True),  # DeepSeek-V3
    (160, 6, 8, 3, False),  # DeepSeek-V2
    (32, 4, 32, 31, True),
    (64, 4, 32, 2, True),
    (24, 4, 4, 4, True),
    (150, 40, 3, 1, True),
]


def pytest_generate_tests(metafunc):
    """Each case is a kernel of its own, so a GPU compiles only a few; the interpreter runs all."""
    on_gpu = metafunc.config.option.gpu
    if "scale" in metafunc.fixturenames:
        cases = [GRID[4], GRID[17], ODD_SIZES[1]] if on_gpu else GRID + ODD_SIZES
        metafunc.parametrize("experts, k, activation, dtype, scale", cases)
    if "num_groups" in metafunc.fixturenames:
        cases = [GROUPINGS[0], GROUPINGS[-1]] if on_gpu else GROUPINGS
        metafunc.parametrize("experts, k, num_groups, top_groups, has_bias", cases)


def test_top_k_routing(implementation, experts, k, activation, dtype, scale):
    rng = np.random.default_rng([experts, k])
    bias = rng.normal(0, 0.1, experts).astype(np.float32) if rng.integers(2) else None
    logits = random_logits(rng, 4 if k > 8 else 13, experts, dtype)
    check(implementation, logits, k, activation=activation, scale=scale, bias=bias, also_bare=True)


def test_hash_routing(implementation, experts, k, activation, dtype, scale):
    rng = np.random.default_rng([experts, k])
    table, ids = rng.integers(-1, experts + 1, (50, k)), rng.integers(0, 50, 21)
    options = {"activation": activation, "scale": scale, "token_ids": ids, "expert_table": table}
    expected = np.where(table[ids] < experts, table[ids], -1)
    logits = random_logits(rng, 21, experts, dtype)
    check(implementation, logits, k, expected=expected, also_bare=True, **options)


def test_group_limited_routing(implementation, experts, k, num_groups, top_groups, has_bias):
    rng = np.random.default_rng(experts)
    logits = random_logits(rng, 12, experts)
    logits[:4] = np.round(rng.normal(size=(4, experts)))
    logits[4, ::7], logits[5] = np.nan, -np.inf
    bias = rng.choice(np.float32([-2, 0, 0.25]), experts) if has_bias else None
    groups = {"num_groups": num_groups, "top_groups": top_groups}
    check(implementation, logits, k, activation="sigmoid", bias=bias, **groups)


def test_groups_rank_by_two_experts_only_with_a_bias():
    logits = np.float32([[3, -3, 2, 2]])
    groups = {"activation": "sigmoid", "num_groups": 2, "top_groups": 1}
    assert_array_equal(check(None, logits, 2, **groups), [[0, 1]])
    bias = np.zeros(4, np.float32)
    assert_array_equal(check(None, logits, 2, bias=bias, **groups), [[2, 3]])


@pytest.mark.parametrize("activation", ["softmax", "sqrt_softplus"])
def test_renormalize_overrides_the_default(implementation, activation):
    logits = random_logits(np.random.default_rng(0), 5, 40)
    check(implementation, logits, 3, activation=activation, renormalize=activation == "softmax")


@pytest.mark.quick
def test_ties_and_nan(implementation):
    logits = np.zeros((4, 70), np.float32)
    logits[1, [69, 40, 8]] = 1
    logits[2, [50, 33, 2]] = np.nan, -np.nan, np.inf
    logits[3] = -np.inf
    expected = [[0, 1, 2, 3], [8, 40, 69, 0], [33, 50, 2, 0], [0, 1, 2, 3]]
    assert_array_equal(check(implementation, logits, 4), expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_ranks_to_the_last_bit(implementation, activation):
    """The bias all but cancels the scores, so any other rounding would change the choice."""
    logits = np.random.default_rng(0).normal(size=(1, 256)).astype(np.float32)
    options = {"activation": activation, "implementation": implementation}
    scores = moe_gate(logits, 8, return_scores=True, **options)[2]
    gate = jax.jit(lambda logits, bias: moe_gate(logits, 8, bias=bias, **options)[1])
    for centre in 57, 0, -57:
        bias = (centre - exact_scores(logits, activation)[0]).astype(np.float32)
        assert_array_equal(gate(logits, bias), exact_choice(scores, 8, bias))


def test_winners_at_every_distance(implementation):
    """The kernel's quick selection holds distances of up to 2^24 - 2 floats from the best."""
    logits = np.full((1, 256), -np.inf, np.float32)
    gate = jax.jit(lambda bias: moe_gate(logits, 3, bias=bias, implementation=implementation)[1])
    for distance in range(2**24 - 4, 2**24 + 2):
        bits = np.full(256, np.float32(8).view(np.int32) - distance - 2)
        bits[[255, 200, 100]] += distance + 2, 2, 1
        assert_array_equal(gate(bits.view(np.float32)), [[255, 200, 100]])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_extreme_logits(implementation, activation):
    levels = np.float32([-3e38, -1e4, -170, -100, -88, -45, -20, -17, 0, 17, 88, 1e4, 3e38])
    logits = np.concatenate([levels[:, None] + np.float32([0, 1, 2]), [[3e38, -3e38, 0]]])
    check(implementation, logits.astype(np.float32), 2, activation=activation)


@pytest.mark.parametrize("activation", ["softmax", "sqrt_softplus"])
def test_unknown_token_ids(implementation, activation):
    table, ids = np.arange(8).reshape(4, 2), np.array([1, -1, 4, 2**31 - 1, 2**32 + 1])
    logits = np.full((5, 8), np.nan, np.float32)
    logits[0] = np.arange(8)
    options = {"activation": activation, "token_ids": ids, "expert_table": table}
    check(implementation, logits, 2, expected=[[2, 3]] + [[-1, -1]] * 4, **options)


def test_wide_integers_do_not_wrap(x64):
    table, ids = jnp.array([[2**32 + 1, 1]], jnp.int64), jnp.array([0, 2**32], jnp.uint64)
    options = {"token_ids": ids, "expert_table": table, "expected": [[-1, 1], [-1, -1]]}
    check(None, np.ones((2, 4), np.float32), 2, **options)


def test_any_batch_shape():
    gate = functools.partial(moe_gate, k=2)
    logits = random_logits(np.random.default_rng(0), 6, 5)
    flat = gate(logits)
    for got, expected in zip(gate(logits.reshape(2, 3, 5)), flat, strict=True):
        assert_array_equal(got, expected.reshape(2, 3, 2))
    assert_array_equal(gate(logits[4])[1], flat[1][4])
    assert [x.shape for x in gate(logits[:0])] == [(0, 2), (0, 2)]
    assert [x.shape for x in gate(logits, k=0)] == [(6, 0), (6, 0)]
    nothing = {"token_ids": 0, "expert_table": np.zeros((0, 2), int)}
    assert_array_equal(gate(logits[0], **nothing), [[0, 0], [-1, -1]])


@pytest.mark.parametrize("routing", ["top_k", "hash"])
def test_many_tokens_share_a_block(implementation, routing):
    rng = np.random.default_rng(0)
    logits, options = random_logits(rng, 515, 20), {}
    if routing == "hash":
        table, ids = rng.integers(0, 20, (9, 3)), rng.integers(0, 9, 515)
        options = {"token_ids": ids, "expert_table": table, "expected": table[ids]}
    check(implementation, logits, 3, also_bare=routing == "hash", **options)


@pytest.mark.large
def test_more_tokens_than_a_grid_axis(implementation):
    favourite = np.arange(300_001) % 8
    logits = np.eye(8, dtype=np.float32)[favourite]
    assert_array_equal(moe_gate(logits, 1, implementation=implementation)[1], favourite[:, None])


@pytest.mark.gpu
@pytest.mark.implementations("triton")
def test_offsets_past_32_bits(implementation):
    favourite = jnp.arange(2**21 + 5) % 1021
    logits = jax.jit(lambda: jax.nn.one_hot(favourite, 1024, dtype=jnp.bfloat16))()
    assert_array_equal(moe_gate(logits, 1, implementation=implementation)[1][:, 0], favourite)


TABLE = {"token_ids": np.zeros(2, int), "expert_table": np.zeros((3, 2), int)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": np.zeros((2, 8), int)}, "logits must be float32"),
        ({"logits": 1.0}, r"logits must have shape \[..., E\]"),
        ({"logits": np.zeros((2, 0))}, "logits must have a static, positive last axis"),
        ({"k": 9}, "k must be at most the 8 experts"),
        ({"k": 2.0}, "k must be a static integer"),
        ({"activation": "relu"}, "activation must be one of"),
        ({"bias": np.zeros(7)}, r"bias must have shape \(8,\)"),
        ({"scale": jnp.ones(2)}, "scale must be a static number"),
        ({"scale": np.inf}, "scale must be finite"),
        ({"renormalize": 1}, "renormalize must be a static True or False"),
        ({"num_groups": 2}, "must be given together, got only num_groups"),
        ({"num_groups": 3, "top_groups": 1}, "num_groups must divide the 8 experts"),
        ({"num_groups": 2, "top_groups": 3}, "top_groups must be at most num_groups=2"),
        ({"num_groups": 8, "top_groups": 1}, "k must be at most the 1 experts"),
        ({"token_ids": np.zeros(2, int)}, "must be given together, got only token_ids"),
        (TABLE | {"token_ids": np.zeros(3, int)}, r"token_ids must have shape \(2,\)"),
        (TABLE | {"token_ids": np.zeros(2)}, "token_ids must hold integers"),
        (TABLE | {"k": 3}, r"expert_table must have shape \[vocabulary, k=3\]"),
        (TABLE | {"bias": np.zeros(8)}, "bias must be None"),
        ({"implementation": "cuda"}, "implementation must be None or one of"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        moe_gate(**{"logits": np.zeros((2, 8), np.float32), "k": 2} | arguments)
