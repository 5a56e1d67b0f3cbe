"""Time against context, for one table."""

import sys
from pathlib import Path

from benchmarks.results import Section


def plot(section: Section, device: str, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print(f"No {path.name}: it needs matplotlib", file=sys.stderr)
        return
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name in section.contenders:
        points = [
            (row.context, result.value / 1e3)
            for row in section.rows
            if (result := row.results.get(name)) and result.value
        ]
        if len(points) > 1:
            axes.loglog(*zip(*points, strict=True), marker="o", label=name)
    contexts = [row.context for row in section.rows if row.context]
    axes.set_xticks(contexts, [f"{context / 1024:g}K" for context in contexts])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="context (keys)", ylabel="time (ms)", title=f"{section.title}\n{device}")
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend()
    figure.savefig(path)
