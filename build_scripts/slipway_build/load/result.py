"""A whole load test's result, in words and as JSON."""

from dataclasses import asdict, dataclass
from typing import Any

from slipway import ModelStatus
from slipway_build.load import search
from slipway_build.load.outcome import Outcome, Percentiles, figure
from slipway_build.load.search import Search

# With fewer, the 99th percentile is only the slowest.
_FEWEST_ANSWERS = 100


@dataclass(frozen=True)
class Result:
    model: ModelStatus
    address: str
    samples: str | None
    items: int
    # A single run, or a search's several.
    found: Outcome | Search

    @property
    def stages(self) -> list[Outcome]:
        return self.found.stages if isinstance(self.found, Search) else [self.found]

    @property
    def shown(self) -> Outcome:
        """The run that the figures are of: a search's best, or else its last."""
        if isinstance(self.found, Search) and self.found.best and self.found.max_rate:
            return self.found.best
        return self.stages[-1]

    @property
    def headline(self) -> str:
        if isinstance(self.found, Search):
            return self.found.verdict()
        sending = self.found.sending_seconds
        waiting = self.found.seconds - sending
        after = f", and {waiting:.1f} s more for the last answers" if waiting >= 0.1 else ""
        return f"{self.found.load} for {sending:.1f} s{after}"

    def warnings(self) -> list[str]:
        warnings = list(self.shown.warnings)
        if isinstance(self.found, Search):
            if (beyond := self.found.beyond) and not warnings:
                warnings += [f"At {beyond.load}: {warning}" for warning in beyond.warnings]
            if 0 < self.shown.answered < _FEWEST_ANSWERS:
                warnings.append(
                    f"p99 rests on {self.shown.answered} answers, so it is only the slowest. "
                    "Pass more --seconds."
                )
        elif self.found.queue_grew:
            warnings.append("Latency rose through the run, so this rate cannot be kept up.")
        return warnings

    def failure(self) -> str | None:
        """Why the command should fail."""
        last = self.stages[-1]
        if last.interrupted:
            return "The test was interrupted."
        if isinstance(self.found, Search) and not search.is_fault(last):
            return None if self.found.max_rate else self.found.verdict()
        if last.failed:
            kinds = (f"{n:,} {kind} ({last.errors[kind]})" for kind, n in last.failed.items())
            return f"Some requests failed: {', '.join(kinds)}"
        if last.unsent:
            return f"{last.unsent:,} requests were due and never sent. Pass a lower --rate."
        return None if last.answered else "No request was sent in that time. Pass more --seconds."

    def figures(self) -> dict[str, str]:
        shown = self.shown
        others = ", ".join(f"{count:,} {kind}" for kind, count in shown.other_failures.items())
        lines = {
            "Answered": f"{shown.answered:,} requests",
            "Overloaded": shown.overloaded and f"{shown.overloaded:,} requests",
            "Failed": others,
            "Unsent": shown.unsent and f"{shown.unsent:,} requests",
            "Throughput": f"{figure(shown.requests_per_second)} requests/s, "
            f"{figure(shown.items_per_second)} items/s",
            "Latency": _spelled(shown.latency_ms),
            "First token": _spelled(shown.first_token_ms),
            "In flight": f"{shown.mean_in_flight:.1f} requests on average",
            "Generator": f"{shown.generator_cores:.0%} of a core",
        }
        return {name: line for name, line in lines.items() if line}

    def to_json(self) -> dict[str, Any]:
        record = {"model": self.model.name, "task": self.model.task, **asdict(self.shown)}
        if isinstance(found := self.found, Search):
            stages = [asdict(s) | {"miss": search.miss(s, found.p99_ms)} for s in found.stages]
            record |= {"p99_ms": found.p99_ms, "max_rate": found.max_rate, "stages": stages}
        return record | {"warnings": self.warnings(), "passed": self.failure() is None}


def _spelled(milliseconds: Percentiles) -> str:
    return ", ".join(f"{p} {ms:,.1f} ms" for p, ms in milliseconds.items())
