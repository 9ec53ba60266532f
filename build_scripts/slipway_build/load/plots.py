"""A load test's plots, as SVG. They hold only figures and fixed words, never a user's text."""

import io
import math
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from slipway_build.load.outcome import Outcome, Percentiles

# In the order of drawing: with few answers the lines coincide, and p99 should be the one seen.
_COLOURS = {"p50": "#0369a1", "p90": "#7c3aed", "p99": "#c2410c"}
_GREY = "#57606a"
# Latencies that span more than this factor go on a logarithmic axis.
_WIDE_SPAN = 20


def against_throughput(
    stages: Sequence[Outcome], missed: Sequence[Outcome], p99_ms: float | None
) -> str:
    """A search has a point for each run. A single run has one, amid a dot for each second."""
    ordered = sorted(stages, key=lambda stage: stage.rate or 0)
    axes = _axes("Throughput (requests/s)")
    rates = [stage.requests_per_second for stage in ordered]
    _lines(axes, rates, [stage.latency_ms for stage in ordered])
    if len(stages) == 1:
        parts = stages[0].timeline
        for name, colour in _COLOURS.items():
            heights = _heights([part.latency_ms for part in parts], name)
            axes.plot([p.requests_per_second for p in parts], heights, ".", c=colour, alpha=0.3)
    if missed:
        axes.plot(
            [stage.requests_per_second for stage in missed],
            _heights([stage.latency_ms for stage in missed], "p99"),
            "kx",
            markersize=10,
            label="missed",
        )
    return _svg(axes, p99_ms)


def against_time(outcome: Outcome, p99_ms: float | None) -> str:
    axes, parts = _axes("Seconds into the run"), outcome.timeline
    _lines(axes, [part.second for part in parts], [part.latency_ms for part in parts])
    return _svg(axes, p99_ms)


def _axes(label: str) -> Axes:
    axes = Figure(figsize=(9, 4), layout="constrained").add_subplot()
    axes.set(xlabel=label, ylabel="Latency (ms)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _heights(latencies: Sequence[Percentiles], name: str) -> list[float]:
    return [latency.get(name, math.nan) for latency in latencies]


def _lines(axes: Axes, places: Sequence[float], latencies: Sequence[Percentiles]) -> None:
    for name, colour in _COLOURS.items():
        axes.plot(places, _heights(latencies, name), "o-", c=colour, markersize=5, label=name)


def _svg(axes: Axes, p99_ms: float | None) -> str:
    if p99_ms:
        axes.axhline(p99_ms, c=_GREY, linestyle="--", label="objective")
    data = axes.dataLim
    axes.set_xlim(0, 1.08 * data.x1 if data.x1 > 0 else 1)
    if data.y0 > 0 and data.y1 > _WIDE_SPAN * data.y0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.1 * data.y1 if data.y1 > 0 else 1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, frameon=False)
    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # words stay words, for screen readers
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        axes.get_figure(root=True).savefig(file, format="svg", metadata=no_metadata)  # type: ignore[union-attr]
    return "<svg" + file.getvalue().partition("<svg")[2]
