"""python -m benchmarks [SUITE...]: check, time, and write the results as JSON and Markdown."""

import argparse
import dataclasses
import faulthandler
import importlib
import importlib.metadata
import json
import os
import pkgutil
import platform
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks import peers, runner, suites
from benchmarks.cases import Table
from benchmarks.plot import plot
from benchmarks.results import Section, markdown, summary

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]
_PACKAGES = "jax jaxlib jax-triton triton torch sglang sgl-deep-gemm sgl-flash-mla apache-tvm-ffi"


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if one of our own contenders was wrong or, outside a smoke run, did not run."""
    parser = _parser()
    options = parser.parse_args(argv)
    # torch needs a share of the card too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    peers.library_folder = options.libraries
    chosen = {name: _tables(name, options) for name in options.suites or SUITES}
    tables = [table for some in chosen.values() for table in some]
    if not tables:
        parser.error("--cases and --contenders leave nothing to run")
    needs_gpu = not options.smoke and not all(table.on_cpu for table in tables)
    if needs_gpu and jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU; --smoke runs tiny shapes on the CPU")

    about, sections = _about(options.smoke), []
    for suite, tables in chosen.items():
        start, current = time.perf_counter(), None
        for table, row in runner.run(tables, options.smoke):
            if table is not current:
                current = table
                unit: Any = "us" if table.measure == "time" else "MiB"
                sections.append(Section(suite, table.title, table.note, unit))
            sections[-1].rows.append(row)
            about["wall_seconds"][suite] = round(time.perf_counter() - start, 1)
            _write(options.out, about, sections)
            if len(sections[-1].rows) == len(table.cases):
                print(markdown(sections[-1]), end="\n\n", flush=True)
                if table.plot:
                    plot(sections[-1], about["device"], options.out / table.plot)
    seconds = ", ".join(f"{suite} {s:.0f} s" for suite, s in about["wall_seconds"].items())
    print(_heading(about), summary(sections), sep="\n\n")
    print(f"\nThe run took: {seconds}. Written to {options.out}")

    allowed = (None, "n/a") if options.smoke else (None,)
    results = [r for section in sections for row in section.rows for r in row.results.values()]
    return int(any(result.ours and result.problem not in allowed for result in results))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", choices=SUITES, metavar="SUITE", help=f"of {', '.join(SUITES)}")
    add("--smoke", action="store_true", help="tiny shapes on the CPU; the times mean nothing")
    pattern: Any = {"type": _pattern, "default": "", "metavar": "REGEX"}
    add("--cases", **pattern, help="keep cases whose 'table title: case name' matches")
    add("--contenders", **pattern, help="keep contenders whose name matches")
    add("--out", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    add(
        "--libraries",
        type=Path,
        default=peers.library_folder,
        metavar="FOLDER",
        help="where the peers' compiled kernels are, or are to be built",
    )
    return parser


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def _tables(suite: str, options: argparse.Namespace) -> list[Table]:
    kept = []
    for table in importlib.import_module(f"benchmarks.suites.{suite}").tables(options.smoke):
        cases = []
        for case in table.cases:
            contenders = [c for c in case.contenders if re.search(options.contenders, c.name)]
            if contenders and re.search(options.cases, f"{table.title}: {case.name}"):
                cases.append(dataclasses.replace(case, contenders=contenders))
        if cases:
            kept.append(dataclasses.replace(table, cases=cases))
    return kept


def _about(smoke: bool) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    device = jax.devices("cpu" if smoke else None)[0]
    return {
        "device": device.device_kind,
        "runtime": " ".join(device.client.platform_version.split()),
        "cpu_cores": os.cpu_count(),
        "smoke": smoke,
        "versions": versions,
        "wall_seconds": {},
    }


def _heading(about: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    return (
        f"# {'Smoke run' if about['smoke'] else 'Benchmarks'} on {about['device']}\n\n"
        f"{about['runtime']}; {about['cpu_cores']} CPU cores; {versions}.\n\n"
        f"Times are per call, the median of {runner.ROUNDS} rounds. A ratio is that column's time "
        "over the first column's."
    )


def _write(folder: Path, about: dict[str, Any], sections: Sequence[Section]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tables = [vars(s) | {"geometric_means": s.geometric_means()} for s in sections]
    (folder / "results.json").write_text(json.dumps(about | {"tables": tables}, default=vars))
    (folder / "results.md").write_text(_page(about, sections))
    suite = sections[-1].suite  # The manual's tables are these pages.
    (folder / f"{suite}.md").write_text(_page(about, [s for s in sections if s.suite == suite]))


def _page(about: dict[str, Any], sections: Sequence[Section]) -> str:
    parts = _heading(about), summary(sections), *map(markdown, sections)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    faulthandler.enable()  # A crash in a compiler or a kernel library then leaves a traceback.
    sys.exit(main())
