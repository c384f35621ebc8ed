"""Plots memory over one step, and peak memory against time. This needs the `plot` extra."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from memsaver.records.record import Record
from memsaver.records.summary import Curve
from memsaver.report.document import printable
from memsaver.report.tables import headline

_PLAIN, _PLANNED, _RECOMPUTING, _BUDGET = "#7f7f7f", "#0072b2", "#e69f00", "#b2182b"
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_LABEL_COLUMNS = 48  # the peak's label wraps at this width


def plot_step(record: Record, ax: Any = None) -> Any:
    """Draw memory over the step, plain and planned, and return the figure."""
    ax = _axes(ax)
    before, after = record.summary.before, record.summary.after
    top_bytes = max(record.baseline_bytes, record.peak_bytes, 1)
    budget_bytes = record.budget_bytes
    # A budget far above the peaks is left off the scale, as it would flatten the curves.
    if budget_bytes is not None and budget_bytes <= 3 * top_bytes:
        top_bytes = max(top_bytes, budget_bytes)
    unit_bytes, unit = _unit(top_bytes)

    def stairs(curve: Curve, shown: Any = True, **style: Any) -> None:
        if curve.bytes:
            heights = np.array(curve.bytes) * shown / unit_bytes
            ax.stairs(heights, np.linspace(0, curve.end, len(heights) + 1), **style)

    stairs(before, color=_PLAIN, fill=True, alpha=0.25, linewidth=0, label="plain")
    stairs(after, color=_PLANNED, fill=True, alpha=0.75, linewidth=0, label="planned")
    if any(after.recomputing):
        stairs(
            after, np.array(after.recomputing), color=_RECOMPUTING, fill=True, label="recomputing"
        )
    stairs(before, color=_PLAIN, linewidth=0.6)  # an outline, visible over the planned curve
    label = "peak, with the allocator's waste"
    for curve, peak_bytes, color in (
        (after, record.peak_bytes, _PLANNED),
        (before, record.baseline_bytes, _PLAIN),
    ):
        neighbours = (max(curve.bytes, default=0), budget_bytes or 0)
        if all(abs(peak_bytes - other) > 0.01 * top_bytes for other in neighbours):
            ax.axhline(peak_bytes / unit_bytes, color=color, linestyle=":", label=label)
            label = ""
    if budget_bytes is not None:
        label = "budget" if budget_bytes <= top_bytes else "budget (off the scale)"
        ax.axhline(budget_bytes / unit_bytes, color=_BUDGET, linestyle="--", label=label)
    _name_the_peak(ax, record, unit_bytes)
    ax.set_xlim(0, max(before.end, after.end))
    ax.set_ylim(0, 1.08 * top_bytes / unit_bytes)
    ax.set_xlabel("Predicted time (the plain step takes 1)")
    ax.set_ylabel(f"Memory of the step ({unit})")
    ax.set_title(headline(record).replace("->", "\N{RIGHTWARDS ARROW}"), fontsize="medium")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="upper right", fontsize="small", framealpha=1)
    return ax.figure


def _name_the_peak(ax: Any, record: Record, unit_bytes: int) -> None:
    curve, at = record.summary.after, record.summary.peak_at
    if not any(curve.bytes):
        return
    share = (int(np.argmax(curve.bytes)) + 0.5) / len(curve.bytes)
    is_high = max(curve.bytes) > record.baseline_bytes / 2
    ax.annotate(
        textwrap.fill(f"peak at {printable(at.layer or at.name)}", _LABEL_COLUMNS),
        (share * curve.end, max(curve.bytes) / unit_bytes),
        xytext=(-12 if share > 0.5 else 12, -36 if is_high else 24),
        textcoords="offset points",
        horizontalalignment="right" if share > 0.5 else "left",
        arrowprops={"arrowstyle": "->"},
        bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 2},
        fontsize="small",
        parse_math=False,
        usetex=False,
    )


def plot_tradeoff(
    curves: Mapping[str, Sequence[tuple[float, int]]], title: str = "", ax: Any = None
) -> Any:
    """Draw peak memory against time, and return the figure.

    Each labelled curve is a list of `(time as a multiple of the plain time, peak bytes)`, joined
    in the order given. A curve of one point is a lone marker. Labels and the title are plain text.
    """
    ax = _axes(ax)
    top_bytes = max((peak for points in curves.values() for _, peak in points), default=0) or 1
    unit_bytes, unit = _unit(top_bytes)
    lines = []
    for index, points in enumerate(curves.values()):
        lines += ax.plot(
            [time for time, _ in points],
            [peak / unit_bytes for _, peak in points],
            marker="osD^vP"[index % 6],
            linestyle="-" if len(points) > 1 else "",
        )
    ax.set_ylim(0, 1.08 * top_bytes / unit_bytes)
    ax.set_xlabel("Time of a step (plain is 1)")
    ax.set_ylabel(f"Peak of the step ({unit})")
    ax.set_title(title, fontsize="medium", parse_math=False, usetex=False)
    ax.grid(alpha=0.3)
    if lines:
        # Set afterwards, since `legend` drops a label that starts with an underscore.
        texts = ax.legend(lines, ["."] * len(lines), fontsize="small").get_texts()
        for text, label in zip(texts, curves, strict=True):
            text.set(text=label, parse_math=False, usetex=False)
    return ax.figure


def pyplot() -> Any:
    try:
        import matplotlib.pyplot
    except ImportError as error:
        raise ImportError(
            'plots need matplotlib, which is in the "plot" extra: pip install "memsaver[plot]"'
        ) from error
    return matplotlib.pyplot


def _axes(ax: Any) -> Any:
    if ax is None:
        _, ax = pyplot().subplots(figsize=(7.5, 4), layout="constrained")
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def _unit(size: int) -> tuple[int, str]:
    power = min((size.bit_length() - 1) // 10, len(_UNITS) - 1)
    return 1024**power, _UNITS[power]
