"""What a run records, and its Markdown form."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Result:
    ours: bool
    calls: int
    value: float | None = None  # Median microseconds per call, or MiB of temporary memory.
    rounds_us: list[float] = field(default_factory=list)
    problem: Literal["n/a", "missing", "wrong", "failed"] | None = None
    detail: str = ""
    routes: list[str] = field(default_factory=list)  # "op: route" for each op that it lowered.


@dataclass
class Row:
    name: str
    flops: float | None = None
    bytes_read: float | None = None
    context: int | None = None
    results: dict[str, Result] = field(default_factory=dict)


@dataclass
class Section:
    suite: str
    title: str
    note: str
    unit: Literal["us", "MiB"]
    rows: list[Row] = field(default_factory=list)

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.results))

    def ratio(self, row: Row, name: str) -> float | None:
        """The time of `name` over that of the first contender: above 1, the first is faster."""
        first, other = row.results.get(self.contenders[0]), row.results.get(name)
        if self.unit != "us" or first is other or first is None or other is None:
            return None
        return other.value / first.value if first.value and other.value else None

    def ratios(self, name: str) -> list[float]:
        return [ratio for row in self.rows if (ratio := self.ratio(row, name)) is not None]

    def geometric_means(self) -> dict[str, float]:
        ratios = {name: self.ratios(name) for name in self.contenders}
        return {name: statistics.geometric_mean(some) for name, some in ratios.items() if some}


def markdown(section: Section) -> str:
    names = section.contenders
    table = [[f"case ({section.unit})", *names], ["---", *["---:"] * len(names)]]
    table += [[row.name, *(_cell(section, row, name) for name in names)] for row in section.rows]
    if means := section.geometric_means():
        table.append(["geometric mean", *(_mean(section, name, means) for name in names)])
        lowest = {name: f"{min(section.ratios(name)):.2f}x" for name in means}
        table.append(["lowest ratio", *(lowest.get(name, "") for name in names)])
    if any(routes := _routes(section)):
        column = [f"route of {names[0]}", "---", *routes, "", ""]
        table = [[*cells, route] for cells, route in zip(table, column, strict=False)]
    problems = dict.fromkeys(
        f"- {name}, {result.problem}: {result.detail}"
        for row in section.rows
        for name, result in row.results.items()
        if result.problem
    )
    lines = "\n".join(f"| {' | '.join(cells)} |" for cells in table)
    return "\n\n".join(
        filter(None, [f"## {section.title}", section.note, lines, "\n".join(problems)])
    )


def summary(sections: Sequence[Section]) -> str:
    """Ratios over all the timed tables of one suite that start with the same contender."""
    lines = []
    for suite in dict.fromkeys(section.suite for section in sections):
        own = [section for section in sections if section.suite == suite]
        first = own[0].contenders[0]
        rows = [row for section in own if section.contenders[0] == first for row in section.rows]
        whole = Section(suite, "", "", own[0].unit, rows)
        for name, mean in whole.geometric_means().items():
            ratios = whole.ratios(name)
            figures = f"{len(ratios)} | {mean:.2f}x | {min(ratios):.2f}x"
            lines.append(f"| {suite} | {name} / {first} | {figures} |")
    head = [
        "| suite | ratio | rows | geometric mean | lowest |",
        "| --- | --- | ---: | ---: | ---: |",
    ]
    return "\n".join(["## Summary", "", *head, *lines]) if lines else ""


def _routes(section: Section) -> list[str]:
    """Those of the first contender in each row. The op is named only where there are several."""
    results = (row.results.get(section.contenders[0]) for row in section.rows)
    taken = [result.routes if result else [] for result in results]
    return [routes[0].split(": ")[1] if len(routes) == 1 else "; ".join(routes) for routes in taken]


def _cell(section: Section, row: Row, name: str) -> str:
    result = row.results.get(name)
    if result is None or result.value is None:
        return (result and result.problem) or ""
    digits = 2 if result.value < 10 else 1 if result.value < 1000 else 0
    text = f"{result.value:.{digits}f}"
    if (ratio := section.ratio(row, name)) is not None:
        return f"{text} ({ratio:.2f}x)"
    if section.unit == "us" and row.flops:
        return f"{text} ({row.flops / result.value / 1e6:.0f} TFLOP/s)"
    if section.unit == "us" and row.bytes_read:
        return f"{text} ({row.bytes_read / result.value / 1e6:.2f} TB/s)"
    return text


def _mean(section: Section, name: str, means: dict[str, float]) -> str:
    if name not in means:
        return ""
    count, total = len(section.ratios(name)), len(section.rows)
    return f"**{means[name]:.2f}x**" + (f" ({count} of {total} rows)" if count < total else "")
