"""The two plots of the benchmark page."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.models.workloads import PLAIN
from benchmarks.ops import COPY, XLA
from benchmarks.report import PAGE, Results, times
from benchmarks.runner import OURS


def bandwidth(results: Results) -> None:
    records, contenders = results["calls"][::-1], (OURS, XLA, "torch.compile", "Liger")
    with _figure(PAGE.with_name("bandwidth.svg"), height=0.27 * len(records) + 1.2) as figure:
        axes, rows = figure.subplots(), [times(results, record) for record in records]
        for name, marker in zip(contenders, "osD^", strict=True):
            shares = {i: 100 * us[COPY] / us[name] for i, us in enumerate(rows) if name in us}
            style = {"s": 55, "zorder": 3} if name == OURS else {"s": 25, "alpha": 0.8}
            axes.scatter(list(shares.values()), list(shares), marker=marker, label=name, **style)
        axes.axvline(100, color="grey", linewidth=1)
        axes.set_yticks(range(len(records)), [record["case"] for record in records])
        axes.set(xlim=(0, 110), ylim=(-0.7, len(records) - 0.3))
        axes.set_xlabel(f"% of the copy ceiling ({results['device']}, 16,384 rows, bf16)")
        axes.grid(alpha=0.25)
        figure.legend(loc="outside upper right", ncols=len(contenders), frameon=False)


def models(results: Results) -> None:
    records = results["calls"][::-1]
    with _figure(PAGE.with_name("models.svg"), height=0.35 * len(records) + 0.7) as figure:
        axes = figure.subplots()
        speedups = [record["us"][PLAIN] / record["us"][OURS] for record in records]
        bars = axes.barh([record["case"] for record in records], speedups)
        axes.bar_label(bars, fmt="{:.2f}x", padding=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.margins(x=0.1)
        axes.set_xlabel(f"speed-up over the fastest plain JAX in bf16 ({results['device']})")


@contextlib.contextmanager
def _figure(file: Path, height: float) -> Iterator[Any]:
    """It is saved so that the same results give the same bytes."""
    yield (drawn := Figure(figsize=(8, height), layout="constrained"))
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        drawn.savefig(file, metadata={"Date": None})
