"""The benchmark runner: its suites run, its checks can fail, and it hides no contender."""

import json
import math
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_dsa
from benchmarks import indexer, runner, selection
from benchmarks.__main__ import SUITES, main
from benchmarks.arrays import normal
from benchmarks.cases import Case, Jax, Table, Torch
from benchmarks.launches import check_kernels, compile_jax
from benchmarks.results import Result, Row, Section, markdown

DOUBLE = Jax("double", lambda x: x * 2, ours=True)


def raising(error):
    def function(x):
        raise error

    return function


@pytest.fixture
def run_toy(monkeypatch, tmp_path):
    """Runs one case that doubles a vector; gives the exit status, results and Markdown."""

    def run(contenders, *flags):
        case = Case(
            "toy",
            lambda: (jnp.arange(4.0),),
            contenders,
            lambda x: np.asarray(x) * 2,
            np.testing.assert_array_equal,
            calls=3,
        )
        suite = types.SimpleNamespace(tables=lambda smoke: [Table("Toy", [case])])
        monkeypatch.setitem(sys.modules, "benchmarks.suites.top_k", suite)
        status = main(["top_k", "--smoke", "--out", str(tmp_path), *flags])
        (table,) = json.loads((tmp_path / "results.json").read_text())["tables"]
        return status, table["rows"][0]["results"], (tmp_path / "results.md").read_text()

    return run


def test_each_row_records_its_routes(run_toy, tmp_path):
    def sorted_twice(x):
        return 2 * jax_dsa.top_k(x, 4, order="index")[0]

    _, results, page = run_toy([Jax("ours", sorted_twice, ours=True), DOUBLE])
    assert [each["routes"] for each in results.values()] == [["top_k: reference"], []]
    assert "| route of ours |" in page and "| reference |" in page
    assert (tmp_path / "top_k.md").read_text() == page


@pytest.mark.parametrize("suite", SUITES)
def test_smoke_run(suite, tmp_path):
    status = main([suite, "--smoke", "--out", str(tmp_path)])
    tables = json.loads((tmp_path / "results.json").read_text())["tables"]
    rows = [row["results"] for table in tables for row in table["rows"]]
    assert [r for row in rows for r in row.values() if r["problem"] not in (None, "n/a")] == []
    assert rows and all(any(r["value"] is not None for r in row.values()) for row in rows)
    assert status == 0


def test_every_peer_keeps_its_column(run_toy):
    peers = [
        Jax("sum", lambda x: x + x),
        Jax("triple", lambda x: x * 3),
        Jax("absent", raising(ModuleNotFoundError("No module named 'absent'"))),
        Jax("broken", raising(RuntimeError("out of memory"))),
        Torch("cuda", raising(RuntimeError("never reached"))),
    ]
    status, results, text = run_toy([DOUBLE, *peers])
    assert status == 0
    assert [r["problem"] for r in results.values()] == [
        None,
        None,
        "wrong",
        "missing",
        "failed",
        "n/a",
    ]
    assert [len(r["rounds_us"]) for r in results.values()] == [6, 6, 0, 0, 0, 0]
    assert "| wrong | missing | failed | n/a |" in text
    assert "broken, failed: RuntimeError: out of memory" in text


@pytest.mark.parametrize("function", [lambda x: x * 3, raising(RuntimeError("no kernel"))])
def test_our_own_fault_fails_the_run(run_toy, function):
    status, results, _ = run_toy([Jax("ours", function, ours=True)])
    assert status == 1
    assert results["ours"]["value"] is None


def test_filters(run_toy, capsys):
    contenders = [DOUBLE, Jax("sum", lambda x: x + x)]
    assert list(run_toy(contenders, "--contenders", "^s", "--cases", "Toy: t")[1]) == ["sum"]
    for flag, pattern, message in [("--cases", "other", "nothing"), ("--contenders", "(", "'('")]:
        with pytest.raises(SystemExit):
            run_toy(contenders, flag, pattern)
        assert message in capsys.readouterr().err


def test_rounds_alternate_and_count_the_second_launch():
    launched = []

    class Clock:
        def time(self, launch):
            launched.append(launch)
            return 1e-3 if len(launched) % 2 else 40e-6

    entries = [runner.Entry(name, Result(ours=False, calls=20)) for name in "ab"]
    runner.time_rounds([entries], Clock())
    assert "".join(launched) == "aabbbbaa" * 3
    assert [entry.result.value for entry in entries] == pytest.approx([2, 2])


def test_xla_keeps_every_call():
    shapes, cpu = (jax.ShapeDtypeStruct((64,), jnp.float32),), jax.devices("cpu")[0]
    text = compile_jax(Jax("sort", jnp.sort), shapes, 5, cpu).as_text()
    assert text.count(" sort(") == 5


def test_plain_jax_does_not_pass_for_our_kernels():
    shape = jax.ShapeDtypeStruct((4,), jnp.float32)

    def check(target, after=lambda x: x):
        lowered = jax.jit(lambda x: after(jax.ffi.ffi_call(target, shape)(x))).lower(shape)
        check_kernels(lowered.as_text(), indexer.REPLACED_OPS)

    check("jax_dsa_top_k_v1")
    check("triton_kernel_call_ffi")
    with pytest.raises(AssertionError, match="none of our kernels"):
        check("lapack_sgetrf_ffi")
    for reference in (lambda x: x @ x, lambda x: jax.lax.top_k(x, 2)):
        with pytest.raises(AssertionError, match="the reference's"):
            check("jax_dsa_top_k_v1", reference)


def test_noise_is_standard_normal():
    first, second = (np.asarray(normal(seed, (100_000,))) for seed in (0, 1))
    assert np.quantile(first, [0.0228, 0.5, 0.8413]) == pytest.approx([-2, 0, 1], abs=0.03)
    assert np.abs(np.corrcoef([first[1:], first[:-1], second[1:]]) - np.eye(3)).max() < 0.02


def test_ratios_and_their_mean():
    def row(ours, peer):
        return Row("row", results={"a": Result(True, 1, ours), "b": Result(False, 1, peer)})

    section = Section("suite", "Title", "", "us", [row(1, 8), row(4, 2), row(1, None)])
    assert math.isclose(section.geometric_means()["b"], 2)
    text = markdown(section)
    assert "**2.00x** (2 of 3 rows)" in text
    assert "| lowest ratio |  | 0.50x |" in text


def test_top_k_checks_can_fail():
    scores = np.array([[1, 5, 3, 3, 0]], np.float32)
    expected = selection.expect(scores, None, selection.Request(2))
    selection.check_exactly(np.array([[1, 2]]), expected)
    selection.check_up_to_ties(np.array([[3, 1]]), expected)
    wrong_scores = np.array([[5, 4.0]]), np.array([[1, 2]])
    for output in [np.array([[2, 1]]), np.array([[1, 3]]), wrong_scores]:
        with pytest.raises(AssertionError):
            selection.check_exactly(output, expected)
    for indices in [[1, 0], [1, 1], [1, -2]]:
        with pytest.raises(AssertionError):
            selection.check_up_to_ties(np.array([indices]), expected)


def test_indexer_checks_can_fail():
    scores = np.array([[1, 5, 3, 2.999, -np.inf]], np.float32)
    check = indexer.selection_check(2)
    check(np.array([[3, 1]]), scores)
    for indices in [[1, 0], [1, 1], [1, 4], [1, -1]]:
        with pytest.raises(AssertionError):
            check(np.array([indices]), scores)
    indexer.check_scores(np.array([[1, 5, 3, 3, np.nan]]), scores)
    with pytest.raises(AssertionError):
        indexer.check_scores(np.array([[1, 5, 3, 3.1, 0]]), scores)
