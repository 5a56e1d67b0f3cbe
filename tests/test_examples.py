"""The examples run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility.compiling import QUICK_XLA_FLAGS


def output_of(example, *arguments):
    script = Path(__file__).parent.parent / "examples" / example
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_quick_start():
    assert "with the reference" in output_of("quickstart.py")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], "with the native"), (["--implementation", "triton"], "with the Triton kernels")],
)
def test_the_quick_start_on_a_gpu(arguments, expected):
    assert expected in output_of("quickstart.py", *arguments)


def test_two_pools_equal_one():
    assert "Two pools and one differ by" in output_of("two_pools.py")


def test_speculative_decoding_equals_a_clean_prefill(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", QUICK_XLA_FLAGS)
    assert "rejected drafts, decode and prefill differ by" in output_of("speculative_decoding.py")


def test_training_on_a_mesh(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib", reason="needs the examples extra")
    monkeypatch.setenv("XLA_FLAGS", QUICK_XLA_FLAGS)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    output = output_of("train.py", "--steps=20", "--length=32", f"--out={tmp_path}")
    assert "on 2 x cpu" in output

    held_out = re.findall(r"dense attention: indexer loss (.*), language loss (.*)", output)
    indexer, language = (list(map(float, by_stage)) for by_stage in zip(*held_out, strict=True))
    assert language[0] < 3.2  # Guessing costs log(256), which is 5.5.
    assert language[0] == language[1] > language[2]  # The warm-up trains the indexers alone.
    assert indexer[1] < 0.75 * indexer[0]

    assert "The restored model generates the same text." in output
    assert {path.name for path in tmp_path.glob("*/*")} == {"checkpoint", "losses.png"}
