"""A build: source, graphs, candidates, gate, publish."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from slipway import Client, SlipwayError, wire
from slipway_backend import unused_memory
from slipway_backend.manifest import Candidate, Deployment, Manifest, NewerFormat
from slipway_build import (
    cache_key,
    choices,
    gate,
    launcher,
    source,
    tasks,
    trial,
    triton_config,
    triton_install,
    workspace,
)
from slipway_build.digests import digest
from slipway_build.gate import Probe
from slipway_build.paddle.folder import PaddleModel
from slipway_build.progress import say, step
from slipway_build.recipe import Recipe
from slipway_build.repository import Damaged, Repository, placement
from slipway_build.source import Source
from slipway_build.tasks import Choice, Evidence, Variant
from slipway_build.text import detect

if TYPE_CHECKING:
    from slipway_build.lowering import Lowering

# LiteRT's converter installs torchao, which `transformers` then imports, with complaints.
for _talkative in ("torchao", "torch.utils._pytree"):
    logging.getLogger(_talkative).setLevel(logging.ERROR)


@dataclass(frozen=True)
class Plan:
    """A recipe with its source found, its task known and its candidates listed."""

    name: str
    recipe: Recipe
    source: Source
    task: str
    samples: Path | None
    choices: list[Choice]
    key: dict[str, str]


def build(repository: Repository, name: str, recipe: Recipe) -> Path:
    """Bring the model up to date with the recipe, and return the folder of its current version."""
    triton_install.check()
    repository.check_replaceable(name)
    plan = _plan(repository, name, recipe)
    recipe_text = plan.recipe.render(over=repository.recipe_file(name))
    if _why_build(repository, plan):
        with workspace.scratch() as work:
            # Asked again, since the build that we waited for may have been this one.
            if reason := _why_build(repository, plan):
                say(f"Building {name} ({plan.task}) from {plan.source.label}: {reason}.")
                built = _make(plan, work)
                with step("Publishing"):
                    return repository.publish(name, built, recipe_text)
    repository.write_recipe(name, recipe_text)
    say(f"{name} is up to date.")
    return repository.require(name)


def reference_probes(
    repository: Repository, name: str, samples: Path, column: str | None = None
) -> list[Probe]:
    """Probes for a built model, with answers taken from its source now."""
    manifest = Manifest.read(repository.require(name))
    recipe = Recipe.read(repository.recipe_file(name))
    found = source.of_recipe(
        recipe.model_copy(update={"revision": manifest.revision}), repository.root
    )
    # Other samples would imply other ranges than the ones that are served.
    served = triton_config.signature_of(manifest.deployment)
    shapes = served and {name: str(span) for name, span in served.ranges.items()}
    recipe = recipe.model_copy(
        update={"samples": str(samples.absolute()), "column": column, "shapes": shapes}
    )
    task = tasks.get(manifest.deployment.task)
    task.read_samples(samples.absolute(), column)  # refuse a bad file before the long steps
    with (
        workspace.scratch(),
        step("Taking reference answers"),
        closing(task.load(found, recipe)) as checkpoint,
    ):
        return checkpoint.sample_probes()


def _plan(repository: Repository, name: str, recipe: Recipe) -> Plan:
    choices.check_target(recipe)
    named = tasks.for_parts(recipe.parts or (), recipe.task)  # before any download
    found = source.of_recipe(recipe, repository.root)
    task = named or tasks.detect(found)
    _check_options(recipe, task)
    if wire.CONTRACTS[task].streams and recipe.is_split:
        if recipe.layout:
            raise SlipwayError(f"{task} has no split layout: its cache lives in its own process.")
        recipe = recipe.model_copy(update={"layout": "fused"})
    tried = choices.for_recipe(recipe, _graph_kinds(found, task, recipe))
    samples = source.local_path(recipe.samples, repository.root) if recipe.samples else None
    if samples:
        # Refuse a bad file before the long steps.
        tasks.get(task).read_samples(samples, recipe.column)
    revisions = {role: part.revision for role, part in found.parts.items() if part.revision}
    pinned = {"task": task, "revision": found.revision, "revisions": revisions or None}
    recipe = recipe.model_copy(update=pinned)
    key = cache_key.compute(recipe, found, samples, tried)
    return Plan(name, recipe, found, task, samples, tried, key)


def _graph_kinds(found: Source, task: str, recipe: Recipe) -> set[str]:
    """Those that the source can give engines."""
    if wire.CONTRACTS[task].streams:
        return {"decoder"}
    kinds = {"onnx"}
    if isinstance(found.graph_files, PaddleModel):
        kinds.add("paddle")
    # On a CPU the other engines are faster, and their servers need no PyTorch.
    is_pytorch = task != "ocr" and not found.graph_files
    if is_pytorch and (recipe.engine or recipe.gpu is not None):
        kinds.add("traced")
    # Windows hold fewer labels than the other graphs, so they are not tried unasked.
    if recipe.engine and task == "decide" and detect.is_gliner2(found):
        kinds.add("windows")
    return kinds


def _check_options(recipe: Recipe, task: str) -> None:
    for other in wire.CONTRACTS:
        for key in {*tasks.get(other).OPTIONS} - {*tasks.get(task).OPTIONS}:
            if getattr(recipe, key) is not None:
                raise SlipwayError(f"{key} is set, and it does not apply to the {task} task.")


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
    parts = triton_config.parts(triton_config.read(folder.parent))
    try:
        repository.check_whole(plan.name, int(folder.name), parts)
    except Damaged as error:
        return str(error)
    return None


def unserved(repository: Repository, name: str, recipe: Recipe, work: Path) -> Path:
    """The winner's folder, under `work`. It has passed the gate, but not yet through Triton."""
    built, manifest, *_ = _choose(_plan(repository, name, recipe), work)
    manifest.write(built)
    return built


def _make(plan: Plan, work: Path) -> Path:
    built, manifest, evidence, limit = _choose(plan, work)
    with step("Checking the winner through Triton"):
        _check_served(plan.name, built, manifest, evidence, limit)
    return built


def _choose(plan: Plan, work: Path) -> tuple[Path, Manifest, Evidence, float]:
    from slipway_build.lowering import Lowering  # loads ONNX's tools, which take a second

    recipe = plan.recipe.model_copy(update={"samples": plan.samples and str(plan.samples)})
    graphs, built = work / "graphs", work / "version"
    graphs.mkdir()
    built.mkdir()
    with step("Loading the checkpoint"):
        checkpoint = tasks.get(plan.task).load(plan.source, recipe)
    with closing(checkpoint):
        with step(f"Taking reference answers from {checkpoint.reference}"):
            evidence = checkpoint.evidence()
            gate.check_reference(evidence.gate)
        variants = checkpoint.export(graphs, plan.choices)
        lowering = Lowering(graphs, plan.task, checkpoint.settings(), recipe)
        workload, limit, notes = checkpoint.workload(), checkpoint.limit, checkpoint.notes()
        reference, graph = checkpoint.reference, checkpoint.graph
    del checkpoint  # candidates need the memory
    unused_memory.trim()

    with trial.Contest(graphs, evidence.gate, limit, workload) as contest:
        entries = [
            entry
            for choice, variant in variants.items()
            for entry in _try(choice, variant, lowering, contest)
        ]
    winner, results = trial.choose([entry.result for entry in entries])

    _, deployment, assets = entries[winner]
    assert deployment
    deployment = lowering.collect(deployment, assets, built)
    if deployment.has_front:
        (built / "model.py").write_text(triton_config.MODEL_PY, encoding="utf-8")
    manifest = Manifest(
        deployment=deployment,
        source=plan.source.public_name,
        revision=recipe.revision,
        reference=reference,
        graph=graph,
        tolerance=recipe.tolerance,
        notes=notes,
        candidates=results,
        cache_key=plan.key,
        files=_digests(built, [*filter(Path.is_file, built.rglob("*"))]),
    )
    return built, manifest, evidence, limit


class _Entry(NamedTuple):
    result: Candidate
    deployment: Deployment | None
    assets: list[str]


def _try(
    choice: Choice, variant: Variant | str, lowering: "Lowering", contest: trial.Contest
) -> Iterator[_Entry]:
    if isinstance(variant, str):
        yield _Entry(trial.loser(choice, variant), None, [])
        return
    choice, deployment = choice._replace(precision=variant.precision or choice.precision), None
    with step(f"Trying {choice} {variant.detail}".strip()):
        try:
            deployment = lowering.deployment(choice, variant)
        except SlipwayError as error:
            result = trial.loser(choice, str(error))
        else:
            result = contest.judge(deployment)
    yield _Entry(result.model_copy(update={"detail": variant.detail}), deployment, variant.assets)
    if (
        result.verdict
        and result.verdict.failure
        and variant.safer
        and (safer := variant.safer(result.verdict))
    ):
        yield from _try(choice, safer, lowering, contest)


def _digests(built: Path, files: Sequence[Path]) -> dict[str, str]:
    return {file.relative_to(built).as_posix(): digest(file) for file in sorted(files)}


def _check_served(
    name: str, built: Path, manifest: Manifest, evidence: Evidence, limit: float
) -> None:
    """Run the gate on a real server, and write the manifest with its verdict."""
    manifest.write(built)
    repository, task = built.with_name("repository"), manifest.deployment.task
    for target, content in placement(name, 1, built).items():
        (repository / target).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            os.link(content, repository / target)
        else:
            (repository / target).write_text(content, "utf-8")
    with launcher.serve(repository) as server, Client(server.address, timeout=3600) as client:
        verdict = gate.run(client, name, task, evidence.gate, limit)
        if verdict.failure:
            logged = "".join(f"\n{error}" for error in server.run.errors()[:1])
            raise SlipwayError(
                f"Through Triton the winner failed the gate on {verdict.failure}. "
                f"Nothing was published. {server.run.loss or ''}{logged}".strip()
            )
        # `verify` must not ask what a sound model cannot answer.
        stored = [
            probe
            for probe in evidence.stored
            if evidence.is_gated(probe) or not gate.run(client, name, task, [probe], limit).failure
        ]
    files = manifest.files | _digests(built, gate.write(built / gate.FILE_NAME, stored))
    manifest.model_copy(update={"served_verdict": verdict, "files": files}).write(built)
