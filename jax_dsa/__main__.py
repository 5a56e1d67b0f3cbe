"""`python -m jax_dsa`: build the native libraries ahead of time, or report what works here."""

import argparse
import sys
from collections.abc import Sequence

from jax_dsa._core.errors import Unavailable, Unsupported
from jax_dsa._core.gpu import local_capabilities
from jax_dsa._info import report
from jax_dsa.ffi._build.cache import build_into_cache
from jax_dsa.ffi._build.compile import Build
from jax_dsa.ffi._build.libraries import LIBRARIES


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
    commands.add_parser("info", help="run a tiny kernel of each kind, and report what happened")
    arguments = parser.parse_args(argv)
    try:
        if arguments.command == "build":
            _build(arguments.arch)
        else:
            for line in report():
                print(line, flush=True)
    except (Unavailable, Unsupported) as error:
        sys.exit(f"error: {error}")


def _capability(text: str) -> int:
    digits = text.removeprefix("sm_").removesuffix("a").replace(".", "")
    if not digits.isdecimal():
        raise argparse.ArgumentTypeError(f"takes a number such as 90, got {text!r}")
    return int(digits)


def _build(capabilities: Sequence[int] | None) -> None:
    builds = [Build(library) for library in LIBRARIES if library.platform == "cpu"]
    gpu_sets = [{each} for each in capabilities] if capabilities else [set(local_capabilities())]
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


if __name__ == "__main__":
    main()
