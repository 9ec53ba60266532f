"""A build: source, graphs, candidates, gate, publish."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

from slipway import Client, SlipwayError
from slipway_backend import engines
from slipway_backend.manifest import Candidate, Deployment, Manifest, NewerFormat, Precision
from slipway_build import (
    cache_key,
    gate,
    launcher,
    source,
    tasks,
    trial,
    triton_config,
    triton_install,
)
from slipway_build.gate import Probe
from slipway_build.progress import say, step
from slipway_build.recipe import Recipe
from slipway_build.repository import Repository
from slipway_build.source import Source

_CACHE_VARIABLE = "SLIPWAY_CACHE"


@dataclass(frozen=True)
class Plan:
    """A recipe with its source found, its task known and its candidates listed."""

    name: str
    recipe: Recipe
    source: Source
    task: str
    samples: Path | None
    candidates: list[tuple[str, Precision]]
    key: dict[str, str]


def build(repository: Repository, name: str, recipe: Recipe) -> Path:
    """Bring the model up to date with the recipe, and return the folder of its current version."""
    triton_install.check()
    repository.check_replaceable(name)
    plan = _plan(repository, name, recipe)
    recipe_text = plan.recipe.render(over=repository.recipe_file(name))
    if _why_build(repository, plan):
        with _workspace() as work:
            # Asked again, since the build that we waited for may have been this one.
            if reason := _why_build(repository, plan):
                say(f"Building {name} ({plan.task}) from {plan.source.label}: {reason}.")
                built = _make(plan, work)
                with step("Publishing"):
                    return repository.publish(name, built, recipe_text)
    repository.write_recipe(name, recipe_text)
    say(f"{name} is up to date.")
    return repository.require(name)


def reference_probes(repository: Repository, name: str, samples: Path) -> list[Probe]:
    """Probes for a built model, with answers taken from its source now."""
    manifest = Manifest.read(repository.require(name))
    recipe = Recipe.read(repository.recipe_file(name))
    found = source.resolve(recipe.source, manifest.revision, repository.root)
    task = tasks.get(manifest.deployment.task)
    own = task.read_samples(samples)
    with step("Taking reference answers"):
        return task.load(found, recipe).probes(own, "your samples")


def _plan(repository: Repository, name: str, recipe: Recipe) -> Plan:
    candidates = _candidates(recipe)
    found = source.resolve(recipe.source, recipe.revision, repository.root)
    task = recipe.task or tasks.detect(found)
    samples = source.local_path(recipe.samples, repository.root) if recipe.samples else None
    if samples:
        tasks.get(task).read_samples(samples)  # refuse a bad file before the long steps
    recipe = recipe.model_copy(update={"task": task, "revision": found.revision})
    key = cache_key.compute(recipe, found, samples)
    return Plan(name, recipe, found, task, samples, candidates, key)


def _candidates(recipe: Recipe) -> list[tuple[str, Precision]]:
    names = [recipe.engine] if recipe.engine else ["onnxruntime", "openvino"]
    offered = {name: engines.get(name).precisions(None) for name in names}
    pairs = [(e, p) for e in names for p in offered[e] if recipe.precision in (None, p)]
    if not pairs:
        offers = "; ".join(f"{e} has {', '.join(offered[e])}" for e in names) or "none is installed"
        wanted = f"{recipe.engine or 'No engine'} {'cannot' if recipe.engine else 'can'} run"
        raise SlipwayError(f"{wanted} {recipe.precision or 'this'} on this machine: {offers}.")
    return pairs


def _why_build(repository: Repository, plan: Plan) -> str | None:
    folder = repository.current(plan.name)
    if folder is None:
        return "not built yet"
    try:
        manifest = Manifest.read(folder)
    except NewerFormat:
        raise
    except SlipwayError:
        return "its manifest is damaged"
    if changed := [part for part in plan.key if manifest.cache_key.get(part) != plan.key[part]]:
        return f"changed {', '.join(changed)}"
    for name, digest in manifest.files.items():
        if not (folder / name).is_file() or cache_key.digest(folder / name) != digest:
            return f"its {name} is damaged"
    return None


@contextmanager
def _workspace() -> Iterator[Path]:
    """A scratch folder, held by one build at a time: two at once would spoil both's timings."""
    cache = Path(os.environ.get(_CACHE_VARIABLE) or platformdirs.user_cache_dir("slipway"))
    cache.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(cache / "build.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        say("Waiting for another build to finish.")
        lock.acquire()
    work = cache.resolve() / "build-in-progress"
    try:
        shutil.rmtree(work, ignore_errors=True)  # of a build that was killed
        work.mkdir(mode=0o700)
        yield work
    finally:
        shutil.rmtree(work, ignore_errors=True)
        lock.release()


def _make(plan: Plan, work: Path) -> Path:
    task, recipe = tasks.get(plan.task), plan.recipe
    bundled = tasks.Samples.split(task.read_samples(task.BUNDLED_SAMPLES))
    own = tasks.Samples.split(task.read_samples(plan.samples)) if plan.samples else None
    with step("Loading the checkpoint"):
        checkpoint = task.load(plan.source, recipe)
    with step(f"Taking reference answers from {checkpoint.reference}"):
        # The user's samples may be private, so only probes from ours go into the repository.
        stored_probes = checkpoint.probes(bundled.gate, "bundled samples")
        probes = stored_probes + (checkpoint.probes(own.gate, "your samples") if own else [])
        gate.check_reference(probes)
    graphs = work / "graphs"
    graphs.mkdir()
    calibration = (own.calibration if own else []) + bundled.calibration
    variants = checkpoint.export(graphs, {p for _, p in plan.candidates}, calibration)
    workload = checkpoint.workload((own or bundled).gate)
    reference, graph, settings = checkpoint.reference, checkpoint.graph, checkpoint.settings()
    del checkpoint  # candidates need the memory

    deployments, results = {}, []
    for index, (engine, precision) in enumerate(plan.candidates):
        if precision not in variants:
            reason = "calibration found no layer that stays within the limit"
            results.append(Candidate(engine=engine, precision=precision, lost_because=reason))
            continue
        deployment = Deployment(
            task=plan.task,
            engine=engine,
            precision=precision,
            graphs=variants[precision].graphs,
            f32_graphs=variants[precision].f32_graphs,
            settings=settings,
            streams=recipe.streams,
        )
        attempt = trial.Trial(
            folder=graphs,
            deployment=deployment,
            probes=probes,
            tolerance=recipe.tolerance,
            workload=workload,
        )
        with step(f"Trying {engine} {precision}"):
            results.append(trial.run(attempt, work))
        deployments[index] = deployment
    winner, results = _choose(results)

    built = work / "version"
    built.mkdir()
    for file in variants[deployments[winner].precision].files:
        (graphs / file).rename(built / file)
    (built / "model.py").write_text(triton_config.MODEL_PY, encoding="utf-8")
    gate.write(built / gate.FILE_NAME, stored_probes)
    manifest = Manifest(
        deployment=deployments[winner],
        # Every caller can read this, so a folder is not shown in full.
        source=plan.source.folder.name if source.is_path(recipe.source) else recipe.source,
        revision=recipe.revision,
        reference=reference,
        graph=graph,
        tolerance=recipe.tolerance,
        candidates=results,
        cache_key=plan.key,
        files={file.name: cache_key.digest(file) for file in sorted(built.iterdir())},
    )
    with step("Checking the winner through Triton"):
        _check_served(plan.name, built, manifest, probes, work / "repository")
    return built


def _choose(results: Sequence[Candidate]) -> tuple[int, list[Candidate]]:
    """The fastest candidate that passed, and all of them with the reasons why the others lost."""
    passed = {
        index: result.items_per_second
        for index, result in enumerate(results)
        if result.items_per_second and not result.lost_because
    }
    if not passed:
        reasons = "".join(f"\n  {r.engine} {r.precision}: {r.lost_because}" for r in results)
        raise SlipwayError(f"No candidate passed, so nothing was published.{reasons}")
    winner = max(passed, key=passed.__getitem__)
    explained = list(results)
    for index in passed.keys() - {winner}:
        reason = f"slower: {passed[index] / passed[winner]:.0%} of the winner's speed"
        explained[index] = results[index].model_copy(update={"lost_because": reason})
    return winner, explained


def _check_served(
    name: str, built: Path, manifest: Manifest, probes: Sequence[Probe], repository: Path
) -> None:
    """Run the gate on a real server, and write the manifest with its verdict."""
    manifest.write(built)
    model = repository / name
    model.mkdir(parents=True)
    (model / triton_config.FILE_NAME).write_text(triton_config.render(1, manifest), "utf-8")
    built.rename(model / "1")
    with launcher.serve(repository) as server, Client(server.address, timeout=3600) as client:
        verdict = gate.run(client, name, manifest.deployment.task, probes, manifest.tolerance)
    if verdict.failure:
        raise SlipwayError(
            f"Through Triton the winner failed the gate on {verdict.failure}. "
            "Nothing was published."
        )
    (model / "1").rename(built)
    manifest.model_copy(update={"served_verdict": verdict}).write(built)
