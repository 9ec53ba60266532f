"""The Prometheus names of a meter's totals and levels. See docs/metrics.md."""

from typing import NamedTuple, get_args

from slipway_backend.meter import Meter, Outcome, Total


class Series(NamedTuple):
    name: str
    help: str
    # Beside the model and its version.
    labels: tuple[tuple[str, str], ...] = ()


def _tokens(kind: str) -> Series:
    return Series("slipway_tokens_total", "Tokens read, written or reused", (("kind", kind),))


COUNTERS: dict[Total, Series] = {
    **{
        outcome: Series("slipway_requests_total", "Requests that ended", (("outcome", outcome),))
        for outcome in get_args(Outcome)
    },
    "input_tokens": _tokens("input"),
    "output_tokens": _tokens("output"),
    "cached_tokens": _tokens("cached"),
    "queue_seconds": Series("slipway_queue_seconds_sum", "Time that requests waited to start"),
    "started": Series("slipway_queue_seconds_count", "Requests that started"),
    "batch_fill": Series("slipway_batch_fill_ratio_sum", "Shares of their budget that runs used"),
    "runs": Series("slipway_batch_fill_ratio_count", "Runs of the engine"),
}
_QUEUE = Series("slipway_queue_fill_ratio", "Share of the queue in use; requests are refused at 1")
_CACHE = Series("slipway_cache_fill_ratio", "Share of the key-value cache that requests hold")
_STARTED = Series("slipway_start_time_seconds", "When the model's process started, in Unix time")


def levels(meter: Meter) -> dict[Series, float]:
    cache = meter.cache_fill()
    always = {_QUEUE: meter.queue_fill(), _STARTED: meter.started_at}
    return always if cache is None else {**always, _CACHE: cache}
