"""Draw peak memory against time from sweeps that tf-compare saved, one panel a workload.

python -m benchmarks plot gpt.json resnet110.json --output sweep.png
"""

import math
import textwrap
from pathlib import Path

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.common import options, results
from benchmarks.common.results import MIB, Result, Row

_BLUE, _ORANGE, _GREEN, _INK, _GREY = "#0b62c4", "#d9600f", "#1b8a6b", "#22262b", "#767e87"
_PURPLE = "#8a4fb0"
_TITLES = {
    "gpt": "GPT",
    "llm": "Long sequence",
    "resnet110": "ResNet-110",
    "unet": "U-Net",
    "densenet121": "DenseNet121",
    "resnet50": "ResNet50",
    "lstm": "LSTM",
}
_BY_HAND = {
    "recompute_grad": dict(label="tf.recompute_grad around blocks", marker="s", color=_ORANGE),
    "remat": dict(label="keras.remat, same placement", marker="x", color="#8a3a05", mew=1.8),
    "sqrt": dict(label="square-root checkpoints", marker="^", color=_GREEN),
    "accumulate": dict(label="gradient accumulation", marker="D", color=_PURPLE),
    "chunked_loss": dict(label="loss and attention in chunks, by hand", marker="P", color=_PURPLE),
}
_WRONG_GRADIENTS = 0.1  # well above what rounding does, even where it flips ReLUs


def draw(sweeps: list[Result], columns: int = 3) -> Figure:
    columns = min(columns, len(sweeps))
    rows = math.ceil(len(sweeps) / columns)
    width = max(4.1 * columns, 7.5)
    figure = Figure((width, 3.4 * rows + 1.2), layout="constrained", facecolor="white")
    for number, sweep in enumerate(sweeps, 1):
        _draw_panel(figure.add_subplot(rows, columns, number), sweep)
    entries = {
        label: handle
        for ax in figure.axes
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        entries.values(), entries, loc="outside upper center", ncols=columns, frameon=False
    )
    routes = " ".join(dict.fromkeys(sweep.route for sweep in sweeps))
    figure.supxlabel(textwrap.fill(routes, int(15 * width)), fontsize=8, color=_GREY)
    return figure


def _draw_panel(ax: Axes, sweep: Result) -> None:
    plain, planned = sweep.row("plain"), _rows(sweep, "auto", "memory", "budget")
    curve = [plain, *sorted(planned, key=lambda row: -row.peak_bytes)]
    ax.plot(*_points(curve), "-o", color=_BLUE, lw=2.2, ms=5.5, mec="white", label="memsaver")
    ax.plot(*_points([plain]), "o", color=_INK, ms=8, label="plain TensorFlow")
    _label(ax, plain, f"{plain.peak_bytes / MIB:.0f} MiB", _INK, (9, 0), "left")
    named = sorted(_rows(sweep, "auto", "memory"), key=lambda row: row.time_ratio)
    for row in named:
        ax.plot(*_points([row]), "o", color=_BLUE, ms=9, mec="white")
        text = f'"{row.method}"\n{plain.peak_bytes / row.peak_bytes:.1f}x less'
        offset, align = ((-7, -13), "right") if row is named[0] else ((9, 0), "left")
        _label(ax, row, text, _BLUE, offset, align, weight="bold")
    for family, style in _BY_HAND.items():
        if placements := _rows(sweep, family):
            best = min(placements, key=lambda row: row.peak_bytes)
            shown = placements if style["color"] == _PURPLE else [best]
            ax.plot(*_points(shown), linestyle="", ms=7.5, **style)
            if family == "recompute_grad" and best.gradient_error > _WRONG_GRADIENTS:
                text = f"gradients {best.gradient_error:.0%} off"
                _label(ax, best, text, style["color"], (5, 11), "left")
    lowest_bytes = min(row.peak_bytes for row in sweep.rows if row.peak_bytes)
    if bound := sweep.lower_bound_bytes:
        ax.axhline(bound / MIB, color=_GREY, ls=(0, (4, 3)), lw=1, label="lower bound (computed)")
        ax.axhspan(0, bound / MIB, color=_GREY, alpha=0.1, lw=0)
        lowest_bytes = min(lowest_bytes, bound)
    _style_axes(ax, sweep, lowest_bytes)


def _style_axes(ax: Axes, sweep: Result, lowest_bytes: int) -> None:
    title = _TITLES[sweep.workload] + (", XLA" if sweep.xla else "")
    ax.set_title(title, loc="left", fontweight="bold", color=_INK)
    ax.set_title(f"batch {sweep.sizes['batch']}", loc="right", fontsize=9, color=_GREY)
    ax.set(xlabel="step time, relative to plain", ylabel="peak memory of a step, MiB", yscale="log")
    highest_bytes = max(row.peak_bytes or 0 for row in sweep.rows)
    ax.set_ylim(0.7 * lowest_bytes / MIB, 1.35 * highest_bytes / MIB)
    left, right = ax.get_xlim()
    ax.set_xlim(left - 0.03 * (right - left), right + 0.25 * (right - left))  # room for labels
    ax.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    ax.yaxis.set_minor_locator(ticker.NullLocator())
    ax.yaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.grid(color="#e6e9ed")
    ax.tick_params(length=0, labelsize=9, labelcolor=_INK)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color("#b9c0c8")


def _rows(sweep: Result, *families: str) -> list[Row]:
    return [r for r in sweep.rows if r.method.partition("=")[0] in families and not r.failure]


def _points(rows: list[Row]) -> tuple[list[float], list[float]]:
    return [row.time_ratio for row in rows], [row.peak_bytes / MIB for row in rows]


def _label(
    ax: Axes,
    row: Row,
    text: str,
    color: str,
    offset: tuple[int, int],
    align: str,
    weight: str = "normal",
) -> None:
    point = row.time_ratio, row.peak_bytes / MIB
    font = dict(color=color, fontsize=8.5, fontweight=weight, ha=align, va="center")
    ax.annotate(text, point, offset, textcoords="offset points", **font)


def main(argv: list[str] | None = None) -> None:
    parser = options.new_parser(__name__, __doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True, help="a .png, .svg or .pdf file")
    parser.add_argument("--columns", type=options.positive, default=3, help="default: 3")
    args = parser.parse_args(argv)
    sweeps = [sweep for file in args.files for sweep in results.load(file)]
    draw(sweeps, args.columns).savefig(args.output, dpi=160)
