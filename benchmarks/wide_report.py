"""wide.py's figures as Markdown tables, and as the README's chart."""

import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from interfaces import INTERFACES
from race import decimals, spread

_GOAL = 2
_INK, _BAR = "#57606a", "#2a78d6"


def tables(subjects: list[dict]) -> str:
    speeds = [["A second", *INTERFACES, "Best peer", "Ratio", "Of the limit", "Error"]]
    costs = [["", "The build's choice", "Build", "Start", "MB when ready; after"]]
    for subject in subjects:
        speeds += [[f"**{subject['title']}**", *[""] * 7], *map(_speeds, subject["rows"])]
        is_built = "engine" in subject
        costs.append(
            [
                subject["title"],
                "{engine} {precision}".format(**subject) if is_built else "",
                f"{subject['build_seconds']:.0f} s" if is_built else "",
                f"{subject['start_seconds']:.1f} s",
                "{:,.0f}; {:,.0f}".format(*subject["megabytes"]),
            ]
        )
    devices = "; ".join(sorted({subject["device"] for subject in subjects}))
    return "\n\n".join([devices, _markdown(speeds), _markdown(costs)])


def _speeds(row: dict) -> list[str]:
    rates = {name: f"{rate:,.{decimals(rate)}f}" for name, rate in row["rates"].items()}
    return [
        f"{row['title']} ({row['unit']})" if row["unit"] == "tokens" else row["title"],
        *(rates.get(name, "") for name in INTERFACES),
        f"{rates[row['peer']]}: {row['peer']}",
        spread(row["ratios"], 2),
        f"{row['share']:.0%}" if row["share"] else "",
        f"{max(row['errors'].get(name, 0) for name in INTERFACES):.0e}",
    ]


def _markdown(rows: list[list[str]]) -> str:
    header, *lines = (f"| {' | '.join(row)} |".replace("  |", " |") for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *lines])


def draw(subjects: list[dict], file: Path) -> None:
    rows = {
        f"{subject['title'].replace('`', '')}\n{row['title']}": row["ratios"]
        for subject in subjects
        for row in subject["rows"]
        if row.get("is_headline")
    }
    middles = [statistics.median(ratios) for ratios in rows.values()]
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "slipway", "font.size": 9}):
        figure = Figure((8, 0.9 + 0.4 * len(rows)), layout="constrained")
        axes = figure.add_subplot(xlabel="Slipway's speed over the best peer's: median and range")
        axes.barh(list(rows), middles, 0.55, color=_BAR)
        for place, (ratios, middle) in enumerate(zip(rows.values(), middles, strict=True)):
            axes.hlines(place, min(ratios), max(ratios), "black", linewidth=1)
            axes.text(max(ratios) + 0.03, place, f"{middle:.2f}x", va="center")
        for ratio, label in ((1, "peer"), (_GOAL, "goal")):
            axes.axvline(ratio, color=_INK, linestyle="--", linewidth=0.8, zorder=0)
            axes.text(
                ratio, 1, label, ha="center", va="bottom", transform=axes.get_xaxis_transform()
            )
        axes.set(xlim=(0, 0.3 + max(_GOAL, *map(max, rows.values()))), ylim=(len(rows) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(file, metadata={"Date": None})
