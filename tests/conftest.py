"""One suite, in several modes.

pytest                  the reference and the CPU handler; compiles the Triton kernels if installed
pytest --interpret      the Triton kernels in Triton's interpreter, on the CPU
pytest --gpu            every implementation on the GPU; fails if there is none
pytest --architectures  compiles the CUDA sources and the Triton kernels for every architecture
"""

import os
import shutil

import jax
import pytest

from jax_dsa._core.errors import Unsupported
from jax_dsa._core.targets import HOPPER, Target

WITH_LAYERS = "test_benchmarks", "test_docs"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on the GPU, or fail")
    parser.addoption("--interpret", action="store_true", help="run in Triton's interpreter")
    parser.addoption("--architectures", action="store_true", help="compile for every GPU")


def pytest_configure(config):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Tests start subprocesses.
    jax.config.update("jax_num_cpu_devices", 8)
    if config.option.interpret:
        os.environ["TRITON_INTERPRET"] = "1"
    if not config.option.gpu:
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
    elif jax.default_backend() != "gpu":
        raise pytest.UsageError("--gpu needs an NVIDIA GPU, and JAX sees none")
    if config.option.interpret:
        from tests.support import interpreter

        interpreter.install()


def pytest_generate_tests(metafunc):
    if "implementation" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("implementations")
    if metafunc.config.option.gpu:
        present = ["xla", "triton", "native"]
    elif metafunc.config.option.interpret:
        present = ["triton"]
    else:
        on_cpu = marker.kwargs.get("native_on_cpu") and shutil.which("c++")
        present = ["xla", "native"] if on_cpu else ["xla"]
    metafunc.parametrize("implementation", [name for name in marker.args if name in present])


def pytest_collection_modifyitems(config, items):
    def belongs(item):
        marks = {mark.name for mark in item.iter_markers()}
        implementation = getattr(item, "callspec", None) and item.callspec.params.get(
            "implementation"
        )
        if "implementation" in item.fixturenames and not isinstance(implementation, str):
            return False  # None of its implementations runs in this mode.
        if config.option.architectures or "architectures" in marks:
            return config.option.architectures and "architectures" in marks
        if config.option.interpret:
            return implementation == "triton" and not marks & {"gpu", "large"}
        if config.option.gpu:
            return bool(implementation) or "gpu" in marks
        return "gpu" not in marks

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("hopper") and Target.on("cuda") not in HOPPER:
        pytest.skip("these kernels are for Hopper")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """On other cards than Hopper, a test is skipped if it names kernels that the card lacks."""
    try:
        return (yield)
    except Unsupported as error:
        if Target.on("cuda") not in HOPPER and "compute capability" in str(error):
            pytest.skip(str(error))
        raise


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """Whole layers take far longer to optimise than to run. The `quick` tests still optimise."""
    has_layers = request.path.parent.name == "nnx" or request.path.stem in WITH_LAYERS
    is_exempt = request.config.option.gpu or request.node.get_closest_marker("quick")
    jax.config.update("jax_disable_most_optimizations", has_layers and not is_exempt)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
