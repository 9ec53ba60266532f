"""Gates and times one candidate in a child process, so that a crash loses only that candidate."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from slipway.client import Caller
from slipway_backend.manifest import Candidate, Deployment, Record
from slipway_build import gate, local, processes, tasks
from slipway_build.gate import Probe
from slipway_build.tasks import Arguments

_MIN_ROUNDS = 3
_MIN_SECONDS = 1.5
_TIMEOUT_SECONDS = 3600


class Trial(Record):
    folder: Path
    deployment: Deployment
    probes: list[Probe]
    tolerance: float | None
    workload: list[Arguments]


def run(trial: Trial, scratch: Path) -> Candidate:
    request, result, log = (scratch / name for name in ("trial.json", "result.json", "trial.log"))
    request.write_text(trial.model_dump_json(), encoding="utf-8")
    result.unlink(missing_ok=True)
    command: list[str | Path] = [sys.executable, "-m", __name__, request, result]
    env = {**os.environ, "TOKENIZERS_PARALLELISM": "false"}
    # Not in the user's folder, where a file could shadow a library.
    with log.open("wb") as output, processes.child(command, output, env, scratch) as child:
        try:
            ended = processes.describe_exit(child.wait(_TIMEOUT_SECONDS))
        except subprocess.TimeoutExpired:
            ended = f"did not finish in {_TIMEOUT_SECONDS} s"
    if child.returncode == 0:
        return Candidate.model_validate_json(result.read_bytes())
    last_words = log.read_text(errors="replace").strip().splitlines()[-1:]
    reason = ": ".join([f"its process {ended}", *last_words])
    engine, precision = trial.deployment.engine, trial.deployment.precision
    return Candidate(engine=engine, precision=precision, lost_because=reason)


def main() -> None:
    request, result = map(Path, sys.argv[1:])
    trial = Trial.model_validate_json(request.read_bytes())
    deployment = trial.deployment
    try:
        with local.load(trial.folder, deployment) as caller:
            verdict = gate.run(caller, "candidate", deployment.task, trial.probes, trial.tolerance)
            speed = _items_per_second(caller, deployment.task, trial.workload)
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}")
    candidate = Candidate(
        engine=deployment.engine,
        precision=deployment.precision,
        items_per_second=round(speed, 2),
        verdict=verdict,
        lost_because=verdict.failure and f"failed the gate on {verdict.failure}",
    )
    result.write_text(candidate.model_dump_json(), encoding="utf-8")


def _items_per_second(caller: Caller, task: str, workload: list[Arguments]) -> float:
    rates: list[float] = []
    started = time.perf_counter()
    while len(rates) < _MIN_ROUNDS or time.perf_counter() - started < _MIN_SECONDS:
        start = time.perf_counter()
        items = sum(len(tasks.call(caller, "candidate", task, call)) for call in workload)
        rates.append(items / (time.perf_counter() - start))
    return statistics.median(rates[1:])  # the first round meets new shapes


if __name__ == "__main__":
    main()
