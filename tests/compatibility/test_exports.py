"""Stored exports load in a new process, and give what the reference gave when they were made."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jax_dsa
from tests.compatibility import stored
from tests.compatibility.calls import CALLS, variants
from tests.compatibility.compiling import QUICK_XLA_FLAGS
from tests.compatibility.custom_calls import FORMATS
from tests.compatibility.handlers import handlers_of

pytestmark = stored.needs_the_exporting_jax

ON_CPU, ON_CUDA = (
    [(name, *variant) for name in CALLS for variant in variants(name) if variant[1] == platform]
    for platform in ("cpu", "cuda")
)


def run_in_a_new_process(exports, folder, **environment):
    file = folder / "calls.pickle"
    requests = {key: (stored.export_path(*key), CALLS[key[0]].operands()) for key in exports}
    file.write_bytes(pickle.dumps(requests))
    done = subprocess.run(
        [sys.executable, "-m", "tests.compatibility.loader", file],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return pickle.loads(file.read_bytes())


@pytest.fixture(scope="module")
def cpu_results(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("registering the handlers needs a C++ compiler")
    folder = tmp_path_factory.mktemp("cpu")
    return run_in_a_new_process(ON_CPU, folder, JAX_PLATFORMS="cpu", XLA_FLAGS=QUICK_XLA_FLAGS)


@pytest.fixture(scope="module")
def cuda_results(tmp_path_factory):
    if jax.devices()[0].compute_capability != "9.0":
        pytest.skip("these were exported for Hopper")
    return run_in_a_new_process(ON_CUDA, tmp_path_factory.mktemp("cuda"))


def assert_right(name, results):
    assert not isinstance(results, str), results
    call = CALLS[name]
    stored.assert_same_results(name, results, call.tolerances)
    with jax.enable_x64(call.x64):
        today = call.jitted("xla").eval_shape(call.operands())
    assert jax.tree.structure(results) == jax.tree.structure(today)


def targets_of(export):
    return set(re.findall(r"custom_call @(jax_dsa\w+)", stored.read_export(*export).mlir_module()))


@pytest.mark.parametrize("export", ON_CPU, ids=".".join)
def test_runs_on_the_cpu(export, cpu_results):
    assert_right(export[0], cpu_results[export])


@pytest.mark.gpu
@pytest.mark.parametrize("export", ON_CUDA, ids=".".join)
def test_runs_on_hopper(export, cuda_results):
    assert_right(export[0], cuda_results[export])


@pytest.mark.parametrize("export", [x for x in ON_CPU + ON_CUDA if "native" in x], ids=".".join)
def test_its_targets_still_exist_and_are_waived(export):
    targets = targets_of(export)
    assert targets
    assert targets <= {check.is_custom_call() for check in jax_dsa.EXPORT_DISABLED_CHECKS}
    assert [target for target in targets if export[2] not in handlers_of(target)] == []


def test_every_target_is_called():
    assert set().union(*map(targets_of, ON_CUDA)) == FORMATS.keys()
