"""A load test's result as one HTML file, which loads nothing and runs no script."""

from datetime import UTC, datetime

import jinja2
from markupsafe import Markup

from slipway_build.load import plots, search
from slipway_build.load.outcome import figure
from slipway_build.load.result import Result


def render(result: Result) -> str:
    p99_ms = result.found.p99_ms if isinstance(result.found, search.Search) else None
    stages = sorted(result.stages, key=lambda stage: stage.rate or 0)
    misses = [search.miss(stage, p99_ms) if p99_ms else None for stage in stages]
    missed = [stage for stage, miss in zip(stages, misses, strict=True) if miss]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["figure"] = figure
    return templates.get_template("report.html").render(
        result=result,
        p99_ms=p99_ms,
        rows=list(zip(stages, misses, strict=True)),
        against_throughput=Markup(plots.against_throughput(stages, missed, p99_ms)),
        against_time=Markup(plots.against_time(result.shown, p99_ms)),
        finished=datetime.now(UTC),
    )
