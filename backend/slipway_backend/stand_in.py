"""What a native backend does with its model, for the embedded Triton, which has only Python's.

It reads nothing that the real backend would not, and checks nothing more. So a repository that
works here does not depend on it.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from slipway.wire import Tensors
from slipway_backend import engines, rows
from slipway_backend.cores import Threads


class StandIn:
    def __init__(self, folder: Path, config: Mapping[str, Any], gpu: int | None) -> None:
        engine = engines.get(config["backend"])
        wanted = config["parameters"].get("intra_op_thread_count", {}).get("string_value")
        threads = Threads.fit(streams=1, cores=min(int(wanted or 1), Threads.fit().cores))
        # These engines take the precision from the file.
        self._runner = engine.load(folder / config["default_model_filename"], "f32", threads, gpu)

    def run(self, requests: Sequence[Tensors]) -> list[Tensors]:
        """Triton sends several at once only if the config lets it batch them."""
        return rows.run_together(self._runner.run, requests)
