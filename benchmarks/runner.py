"""Compiles a suite, checks every answer, then times the contenders in alternating rounds."""

import os
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from benchmarks import routes
from benchmarks.arrays import to_torch
from benchmarks.cases import Case, Contender, Jax, Skipped, Table
from benchmarks.clock import DeviceClock, HostClock, Launch
from benchmarks.launches import capture_torch, compile_function, compile_jax
from benchmarks.results import Result, Row
from jax_dsa._core.errors import Unavailable, Unsupported

ROUNDS = 6
_GROUP_BYTES = 400 << 20  # Small cases are made ready together, until their inputs reach this.
_WARM_UNDER_SECONDS = 2e-3

Clock = DeviceClock | HostClock


@dataclass
class Entry:
    """A contender that gave the right answer and is ready to be timed."""

    launch: Launch
    result: Result


@dataclass
class Compilation:
    work: Callable[[], jax.stages.Compiled]
    future: Future = field(init=False)
    routes: list[str] = field(default_factory=list)

    def run(self) -> jax.stages.Compiled:
        with routes.taken() as taken:
            executable = self.work()
        self.routes = list(taken)
        return executable

    def result(self) -> Any:
        """The executable. Raises what compiling it raised."""
        return self.future.result()


@dataclass
class Job:
    """A case on its way through the runner."""

    table: Table
    case: Case
    device: Any
    smoke: bool
    input_bytes: int = 0
    make_inputs: Compilation | None = None
    expect: Compilation | None = None
    executables: dict[str, Compilation] = field(default_factory=dict)

    def calls(self, contender: Contender) -> int:
        calls = contender.calls or self.case.calls if self.table.measure == "time" else 1
        return min(calls, 2) if self.smoke else calls


def run(tables: Sequence[Table], smoke: bool) -> Iterator[tuple[Table, Row]]:
    """Yields the rows in order, as they are measured."""
    cpu = jax.devices("cpu")[0]
    jobs = [
        Job(table, case, cpu if smoke or table.on_cpu else jax.devices()[0], smoke)
        for table in tables
        for case in table.cases
    ]
    _compile(jobs)
    clocks: dict[str, Clock] = {"cpu": HostClock()}
    if any(job.device.platform == "gpu" for job in jobs):
        clocks["gpu"] = DeviceClock()
    for group in _groups(jobs):
        clock = clocks[group[0].device.platform]
        rows, entries = zip(*(_prepare(job, clock) for job in group), strict=True)
        time_rounds(entries, clock)
        del entries
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()
        yield from zip((job.table for job in group), rows, strict=True)


def time_rounds(cases: Sequence[Sequence[Entry]], clock: Clock) -> None:
    """Times each case's contenders in turn, reversing the order every round."""
    for entries in cases:
        for round_number in range(ROUNDS):
            for entry in entries[:: -1 if round_number % 2 else 1]:
                seconds = clock.time(entry.launch)
                if seconds < _WARM_UNDER_SECONDS:
                    # That launch left the caches as this contender leaves them, not as another did.
                    seconds = clock.time(entry.launch)
                entry.result.rounds_us.append(seconds * 1e6 / entry.result.calls)
        for entry in entries:
            entry.result.value = statistics.median(entry.result.rounds_us)


def _compile(jobs: Sequence[Job]) -> None:
    """All at once, and before any timing: XLA's autotuner runs kernels of its own."""
    tasks: dict[Any, Compilation] = {}

    def task(compiler: Callable[..., Any], subject: Any, shapes: Any, *rest: Any) -> Compilation:
        key = (subject, str(shapes), rest)  # Cases that differ only in their data share one.
        return tasks.setdefault(key, Compilation(partial(compiler, subject, shapes, *rest)))

    for job in jobs:
        case = job.case
        shapes = jax.eval_shape(case.inputs)
        job.input_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
        if job.table.measure == "time":
            job.make_inputs = task(compile_function, case.inputs, (), job.device)
            if case.jit_expect:
                job.expect = task(compile_function, case.expect, shapes, job.device)
        for contender in case.contenders:
            if isinstance(contender, Jax):
                job.executables[contender.name] = task(
                    compile_jax, contender, shapes, job.calls(contender), job.device
                )

    # Neighbours often need the same Triton kernel, and would each compile it if they ran together.
    with routes.recording(), ThreadPoolExecutor(os.cpu_count()) as pool:
        for compilation in random.Random(0).sample(list(tasks.values()), len(tasks)):
            compilation.future = pool.submit(compilation.run)


def _groups(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    group: list[Job] = []
    held = 0
    for job in jobs:
        # Long calls tend to have large outputs, so such a case goes alone.
        size = job.input_bytes + _GROUP_BYTES * (job.case.calls < 20)
        if group and (held + size > _GROUP_BYTES or job.device != group[0].device):
            yield group
            group, held = [], 0
        group.append(job)
        held += size
    if group:
        yield group


def _prepare(job: Job, clock: Clock) -> tuple[Row, list[Entry]]:
    case = job.case
    row, entries = Row(case.name, case.flops, case.bytes_read, case.context), []
    if job.make_inputs is not None:
        inputs = job.make_inputs.result()()
        with jax.default_device(job.device):
            expected = (job.expect.result() if job.expect else case.expect)(*inputs)
    for contender in case.contenders:
        ours = isinstance(contender, Jax) and contender.ours
        result = row.results[contender.name] = Result(ours=ours, calls=job.calls(contender))
        if compilation := job.executables.get(contender.name):
            result.routes = compilation.routes
        try:
            if job.make_inputs is None:
                analysis = job.executables[contender.name].result().memory_analysis()
                held = analysis.argument_size_in_bytes + analysis.output_size_in_bytes
                held = held if job.table.measure == "peak" else 0
                result.value = (analysis.temp_size_in_bytes + held) / 2**20
                continue
            launch, output = _first_launch(job, contender, inputs, clock)
            (contender.check or case.check)(output, expected)
            del output
            entries.append(Entry(launch, result))
        except (Skipped, Unavailable, Unsupported) as error:
            result.problem, result.detail = "n/a", _summary(error)
        except ImportError as error:
            result.problem, result.detail = "missing", _summary(error)
        except AssertionError as error:
            result.problem, result.detail = "wrong", _summary(error)
        except Exception as error:  # One broken contender must not cost the other columns.
            result.problem, result.detail = "failed", f"{type(error).__name__}: {_summary(error)}"
    return row, entries


def _first_launch(job: Job, contender: Contender, inputs: Any, clock: Clock) -> tuple[Launch, Any]:
    """The launch to time, and an output that came from it."""
    calls = job.calls(contender)
    if isinstance(contender, Jax):
        executable, input_sets = job.executables[contender.name].result(), [inputs] * calls
        return lambda: executable(input_sets), jax.block_until_ready(executable(input_sets))[-1]
    if not isinstance(clock, DeviceClock):
        raise Skipped("needs a GPU")
    call = contender.prepare(*to_torch(inputs))
    replay, output = capture_torch(call, calls, clock.stream)
    # A graph holds bare addresses: `call` keeps the tensors behind them alive.
    return lambda _alive=call: replay(), output  # type: ignore[misc]


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
