"""`python -m jax_dsa info` says what really ran."""

import re
from functools import partial

import jax
import pytest

from jax_dsa import __main__ as command_line
from jax_dsa._core.targets import HOPPER, Target
from jax_dsa._trials import TRIALS
from jax_dsa.ffi._build.libraries import LIBRARIES
from tests.support import programs


def info(capsys):
    command_line.main(["info"])
    versions, *lines = capsys.readouterr().out.splitlines()
    assert f"jax {jax.__version__}," in versions
    return dict(line.split(": ", 1) for line in lines if ": " in line)


def test_with_no_gpu(capsys):
    lines = info(capsys)
    assert lines["xla"] == lines["native top_k on cpu"] == "works"
    for kind in ("triton", "native top_k on cuda", "native attention_forward on cuda"):
        assert lines[kind].startswith("does not work: JAX sees no NVIDIA GPU")
    assert lines["top_k"] == "reference (xla), cpp (native)"


def test_a_kernel_that_loads_but_is_wrong_does_not_work(capsys, monkeypatch):
    call = jax.ffi.ffi_call
    monkeypatch.setattr(
        jax.ffi, "ffi_call", lambda *types: lambda x, *rest, **k: call(*types)(-x, *rest, **k)
    )
    jax.clear_caches()
    assert "differs from the reference" in info(capsys)["native top_k on cpu"]
    jax.clear_caches()


@pytest.mark.parametrize("library", LIBRARIES[1:], ids=lambda library: library.name)
def test_each_cuda_library_has_a_trial_that_calls_it(library):
    call, operands = TRIALS[library.name]()
    assert programs.gpu_targets(partial(call, "native"), *operands) & set(library.targets)


@pytest.mark.gpu
def test_on_a_gpu(capsys):
    lines = info(capsys)
    assert lines["xla"] == lines["triton"] == lines["native top_k on cuda"] == "works"
    expected = "works$" if Target.on("cuda") in HOPPER else "does not work: .* covers sm_90a"
    for library in LIBRARIES:
        if library.name != "top_k":
            assert re.match(expected, lines[f"native {library.name} on cuda"])
