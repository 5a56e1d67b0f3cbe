"""`python -m jax_dsa`: build the native libraries ahead of time, or report what works here."""

import argparse
import sys
from collections.abc import Sequence

import jax
import jaxlib.version

from jax_dsa._errors import Unavailable, Unsupported
from jax_dsa.ffi._cache import build_into_cache, cache_dir
from jax_dsa.ffi._compile import Build
from jax_dsa.ffi._libraries import LIBRARIES, Library
from jax_dsa.ffi._load import NO_GPU, gpu_capabilities, load
from jax_dsa.kernels import require_triton


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jax_dsa")
    commands = parser.add_subparsers(dest="command", required=True)
    build = commands.add_parser("build", help="compile the native libraries into the cache")
    build.add_argument(
        "--arch",
        nargs="+",
        action="extend",
        type=_capability,
        help="GPU architectures, such as 80 90 100 (default: the GPUs that are present)",
    )
    commands.add_parser("info", help="print which implementations work here, and why others do not")
    arguments = parser.parse_args(argv)
    try:
        if arguments.command == "build":
            _build(arguments.arch)
        else:
            _info()
    except (Unavailable, Unsupported) as error:
        sys.exit(f"error: {error}")


def _capability(text: str) -> int:
    digits = text.removeprefix("sm_").removesuffix("a").replace(".", "")
    if not digits.isdecimal():
        raise argparse.ArgumentTypeError(f"takes a number such as 90, got {text!r}")
    return int(digits)


def _build(capabilities: Sequence[int] | None) -> None:
    builds = [Build(library) for library in LIBRARIES if library.platform == "cpu"]
    gpu_sets = [{each} for each in capabilities] if capabilities else [gpu_capabilities()]
    for gpus in filter(None, gpu_sets):
        builds += _cuda_builds(gpus)
    for build in builds:
        print(f"{build}: {build_into_cache(build)}", flush=True)
    if not any(gpu_sets):
        print("JAX sees no NVIDIA GPU. To build for one, name it: --arch 90")


def _cuda_builds(gpus: set[int]) -> list[Build]:
    builds, refusals = [], []
    for library in LIBRARIES:
        if library.platform == "cuda":
            try:
                builds.append(Build(library, library.architectures_for(gpus)))
            except Unsupported as error:
                refusals.append(str(error))
    if not builds:
        raise Unsupported("; ".join(refusals))
    return builds


def _info() -> None:
    print(f"jax {jax.__version__}, jaxlib {jaxlib.version.__version__}")
    print("devices:", ", ".join(sorted({device.device_kind for device in jax.local_devices()})))
    print("cache:", cache_dir())
    print("xla: works")
    print("triton:", _triton_status())
    for library in LIBRARIES:
        print(f"native {library.name} on {library.platform}:", _native_status(library), flush=True)


def _triton_status() -> str:
    if not gpu_capabilities():
        return f"does not work: {NO_GPU}"
    try:
        require_triton("cuda")
        from jax_dsa._gpu import compute_capability

        compute_capability()
    except (Unavailable, Unsupported) as error:
        return f"does not work: {error}"
    return "works"


def _native_status(library: Library) -> str:
    if library.platform == "cuda" and not gpu_capabilities():
        return f"does not work: {NO_GPU}"
    try:
        load(library.name, library.platform)
    except (Unavailable, Unsupported) as error:
        return f"does not work: {error}"
    return "works"


if __name__ == "__main__":
    main()
