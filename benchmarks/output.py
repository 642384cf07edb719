"""Results as a table, as JSON and as a chart."""

import json
import platform
from collections.abc import Sequence
from pathlib import Path

import torch

from torchops_ds import _C
from torchops_ds.cli.table import format_table

from .harness import Result


def table(result: Result) -> str:
    rows = [("", "median ms", "time / ours", "target")]
    for name in result.samples:
        ratio, target = result.ratio(name), result.targets.get(name)
        verdict = f"{target:.2f} {'met' if ratio >= target else 'MISSED'}" if target else ""
        rows.append((name, f"{result.median(name) * 1e3:.4g}", f"{ratio:.2f}", verdict))
    times = [format_table(rows)] if result.samples else []
    return "\n".join([result.title, *times, *result.notes, ""])


def write_json(results: Sequence[Result], path: Path) -> None:
    machine = {
        "torch": torch.__version__,
        "architecture": platform.machine(),
        "instruction_set": _C.instruction_set(),
        "threads": torch.get_num_threads(),
    }
    comparisons = [
        {
            "title": result.title,
            "notes": result.notes,
            "contenders": {
                name: {
                    "median_seconds": result.median(name),
                    "ratio": result.ratio(name),
                    "target": result.targets.get(name),
                    "seconds": samples,
                }
                for name, samples in result.samples.items()
            },
        }
        for result in results
    ]
    path.write_text(json.dumps({"machine": machine, "comparisons": comparisons}, indent=1))


def write_chart(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    if not (results := [result for result in results if result.samples]):
        return
    heights = [len(result.samples) + 1.5 for result in results]
    figure = Figure(figsize=(8, 0.24 * sum(heights) + 0.4), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for panel, result in zip(panels, results, strict=True):
        names = list(result.samples)
        colors = ["#1f6feb"] + ["#9aa4af"] * (len(names) - 1)
        bars = panel.barh(names, [result.ratio(name) for name in names], color=colors)
        labels = [f"{result.ratio(n):.2f}x  ({result.median(n) * 1e3:.4g} ms)" for n in names]
        panel.bar_label(bars, labels, padding=3, fontsize=8)
        panel.set_title(result.title, loc="left", fontsize=9, fontweight="bold")
        panel.tick_params(labelsize=8, length=0)
        panel.set(xticks=[], frame_on=False)
        panel.margins(x=0.3)
        panel.invert_yaxis()
    figure.supxlabel("time relative to torchops_ds (shorter is faster)", fontsize=9)
    figure.savefig(path, dpi=110)
