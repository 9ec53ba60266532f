"""`slipway build`, `report` and `verify`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from slipway.errors import SlipwayError
from slipway.shapes import ShapeRange
from slipway_build.cli import options

if TYPE_CHECKING:
    from slipway_backend.manifest import Manifest, Verdict
    from slipway_build.recipe import Recipe
    from slipway_build.repository import Repository


def _by_input(_: click.Context, __: click.Parameter, flags: list[str]) -> dict[str, str] | None:
    shapes: dict[str, str] = {}
    for flag in flags:
        name, _equals, span = flag.rpartition("=")
        if not name or name in shapes:
            raise click.BadParameter(f"{flag!r}: give each input once, as INPUT=MIN:OPT:MAX.")
        try:
            shapes[name] = str(ShapeRange.parse(span))
        except ValueError as error:
            raise SlipwayError(f"--shape {flag}: {error}.") from None
    return shapes or None


def _by_role(_: click.Context, __: click.Parameter, flags: list[str]) -> dict[str, str] | None:
    parts: dict[str, str] = {}
    for flag in flags:
        role, _equals, source = flag.partition("=")
        if not role or not source or role in parts:
            raise click.BadParameter(f"{flag!r}: give each role once, as ROLE=SOURCE.")
        parts[role] = os.path.expanduser(source)  # noqa: PTH111  # a shell leaves ~ after = alone
    return parts or None


@click.command()
@click.argument("source", required=False)
@click.option("--name", help="The model's name.  [default: the last part of SOURCE, or the task]")
@options.repo
@click.option(
    "--task",
    help="embed, rerank, classify, decide, ocr, generate, music or tensor.  [default: detected]",
)
@click.option(
    "--part",
    "parts",
    multiple=True,
    metavar="ROLE=SOURCE",
    callback=_by_role,
    help="In place of SOURCE, each piece of a pipeline: det, rec and orient for ocr; "
    "generator, codec and tokenizer for music.",
)
@click.option("--revision", help="A hub branch, tag or commit.  [default: the recipe's, else main]")
@click.option("--target", help="cpu or gpu.  [default: cpu]")
@click.option("--device", type=int, help="Which GPU, with --target gpu.  [default: 0]")
@click.option("--engine", help="Try only onnxruntime, openvino, paddle, litert, tensorrt or torch.")
@click.option("--precision", help="Try only f32, f16, bf16 or int8.")
@click.option("--layout", help="fused or split.  [default: split on a GPU, else fused]")
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="INPUT=MIN:OPT:MAX",
    callback=_by_input,
    help="An input's range, like x=1x3x32x32:4x3x64x64:8x3x512x512. May be repeated.",
)
@options.samples("Your own inputs, to calibrate, gate and time on.")
@options.column
@click.option("--tolerance", type=float, help="Replace the gate's limit. This is recorded.")
@click.option("--max-tokens", type=int, help="Change the checkpoint's length limit.")
@click.option("--cache-mb", type=int, help="For generate: the KV cache's size.  [default: 1024]")
@click.option(
    "--weights", help="For music: native, f32, f16, bf16 or q8_0.  [default: by the gate]"
)
@click.option("--generator-weights", help="The same, for the generator alone.")
@click.option("--codec-weights", help="The same, for the codec alone.")
@click.option("--generator-mb", type=int, help="For music: the generator's memory, with its cache.")
@click.option("--codec-mb", type=int, help="For music: the codec's memory.")
@click.option(
    "--memory-saver/--no-memory-saver",
    default=None,
    help="For music: keep one part loaded at a time.",
)
def build(
    source: str | None, name: str | None, repo: Path, samples: Path | None, **flags: Any
) -> None:
    """Build SOURCE into the repository: a hub id, a folder, or an ONNX file.

    With no SOURCE or --part, build the repository's recipes, or the one that --name picks.
    """
    with options.needs("build"):
        from slipway_build import build as pipeline
        from slipway_build.recipe import check_name
        from slipway_build.repository import Repository
        from slipway_build.source import recipe_path

        repository = Repository(repo)
        flags["samples"] = samples and recipe_path(samples, repo)
        given = {key: value for key, value in flags.items() if value is not None}
        if source or "parts" in given:
            recipes = dict([_recipe_for(repository, source, name, given)])
        else:
            recipes = _stored_recipes(repository, name, given)
        failed = []
        for model, recipe in recipes.items():
            try:
                _print_report(model, pipeline.build(repository, check_name(model), recipe))
            except SlipwayError as error:
                if len(recipes) == 1:
                    raise
                click.echo(f"Error: {model}: {error}", err=True)
                failed.append(model)
        if failed:
            raise SlipwayError(f"{len(failed)} of {len(recipes)} failed: {', '.join(failed)}.")


def _recipe_for(
    repository: "Repository", source: str | None, name: str | None, given: dict[str, Any]
) -> tuple[str, "Recipe"]:
    from slipway_build.recipe import Recipe, check_name
    from slipway_build.tasks import for_parts

    parts = {role: _written(part, repository) for role, part in given.get("parts", {}).items()}
    fields: dict[str, Any] = {
        "source": source and _written(source, repository),
        "parts": parts or None,
    }
    model = check_name(
        name or (_name_of(source) if source else str(for_parts(parts, given.get("task"))))
    )
    if (file := repository.recipe_file(model)).exists():
        stored = Recipe.read(file)
        if stored.model_dump(include={"source", "parts"}) == fields:
            # The flags state the build anew; these have no flag, or pin the same source.
            kept = {"revision", "revisions", "streams", "queue_tokens", "queue_requests"}
            fields |= stored.model_dump(include=kept)
        elif not name:
            raise SlipwayError(
                f"{file} builds {stored.source or 'other parts'}. "
                f"Pass --name {model} to replace it, or another name."
            )
    return model, Recipe.parse(fields | given | {"parts": parts or None}, "Options")


def _is_local(source: str) -> bool:
    from slipway_build.source import is_path

    return is_path(source) or Path(source).exists() or source.endswith(".onnx")


def _written(source: str, repository: "Repository") -> str:
    """As a recipe names it."""
    from slipway_build.source import recipe_path

    return recipe_path(Path(source), repository.root) if _is_local(source) else source


def _name_of(source: str) -> str:
    last_part = Path(source).resolve().name if _is_local(source) else source.rpartition("/")[2]
    if Path(source).is_file():
        file = Path(source).absolute()
        last_part = file.parent.name if file.stem in ("model", "inference") else file.stem
    return re.sub(r"[^A-Za-z0-9._-]+", "-", last_part).strip("-._")


def _stored_recipes(
    repository: "Repository", name: str | None, given: dict[str, Any]
) -> dict[str, "Recipe"]:
    from slipway_build.recipe import Recipe

    names = repository.recipes()
    if not names or (name and name not in names):
        missing = f"no recipe {name}.toml, only {', '.join(names)}" if names else "no recipes"
        raise SlipwayError(f"{repository.root} has {missing}. Run `slipway build SOURCE`.")
    if given and not name:
        flag = next(iter(given)).replace("_", "-").replace("shapes", "shape")
        raise SlipwayError(f"--{flag} changes one recipe. Pass a SOURCE or --name as well.")
    recipes = {}
    for model in [name] if name else names:
        stored = Recipe.read(repository.recipe_file(model))
        shapes = {**(stored.shapes or {}), **given.get("shapes", {})} or None
        recipes[model] = Recipe.parse(stored.model_dump() | given | {"shapes": shapes}, "Options")
    return recipes


@click.command()
@click.argument("name")
@options.repo
@options.as_json
def report(name: str, repo: Path, as_json: bool) -> None:
    """Show each candidate's speed and error, and why it lost."""
    with options.needs("backend"):
        from slipway_backend.manifest import Manifest
        from slipway_build.repository import Repository

    folder = Repository(repo).require(name)
    if as_json:
        options.print_json(Manifest.read(folder).model_dump())
    else:
        _print_report(name, folder)


def _print_report(name: str, folder: Path) -> None:
    from slipway_backend.manifest import Manifest

    manifest = Manifest.read(folder)
    deployment, served = manifest.deployment, manifest.served_verdict
    revision = f" at {manifest.revision[:12]}" if manifest.revision else ""
    click.echo(
        f"{name}, version {folder.name}: {deployment.task} on {deployment.engine} "
        f"{deployment.precision}, {deployment.layout} layout"
    )
    click.echo(f"Source:    {manifest.source}{revision} ({manifest.graph} graph)")
    click.echo(f"Reference: {manifest.reference} in fp32")
    click.echo(f"Device:    {manifest.cache_key['device']}")
    for subject, note in manifest.notes.items():
        click.echo(f"{subject + ':':11}{note}")
    if served:
        click.echo(f"Gate:      {_summary(served, manifest)}")
    rows = [
        [
            candidate.engine,
            f"{candidate.precision} {candidate.detail}".strip(),
            f"{candidate.items_per_second:,.1f}" if candidate.items_per_second else "-",
            _error(candidate.verdict),
            candidate.lost_because or "chosen",
        ]
        for candidate in sorted(manifest.candidates, key=lambda c: -(c.items_per_second or 0))
    ]
    click.echo()
    options.print_table(["engine", "precision", "items/s", "worst error", "outcome"], rows)


def _error(verdict: "Verdict | None") -> str:
    if verdict is None:
        return "-"
    return "not finite" if verdict.error is None else f"{verdict.error:.1e}"


def _summary(verdict: "Verdict", manifest: "Manifest") -> str:
    origin = ", set by --tolerance" if manifest.tolerance else ""
    return (
        f"worst {verdict.metric} {_error(verdict)} over {verdict.answers} answers through Triton "
        f"(limit {verdict.limit:g}{origin})"
    )


@click.command()
@click.argument("name")
@options.repo
@options.samples("Gate on these inputs too. Loads the source, so it needs the [build] extra.")
@options.column
@options.as_json
@options.server
def verify(
    name: str,
    repo: Path,
    samples: Path | None,
    column: str | None,
    as_json: bool,
    connect: options.Connect,
) -> None:
    """Run the gate against a running server."""
    options.check_column(column, samples)
    with options.needs("backend"):
        from slipway_backend.manifest import Manifest
        from slipway_build import gate
        from slipway_build.repository import Repository

    repository = Repository(repo)
    folder = repository.require(name)
    manifest = Manifest.read(folder)
    probes = gate.read(folder / gate.FILE_NAME)
    if not probes and not samples:
        raise SlipwayError(
            f"{name} passed the gate on your samples alone, which are never stored. Pass --samples."
        )
    with connect() as client:
        for served in client.status():
            if served.name == name and str(served.version) != folder.name:
                raise SlipwayError(
                    f"The server has version {served.version} of {name}, and {repo} has version "
                    f"{folder.name}. Restart it, or serve with --reload."
                )
        if samples:
            with options.needs("build"):
                from slipway_build.build import reference_probes

                probes += reference_probes(repository, name, samples, column)
        assert manifest.served_verdict
        limit = manifest.served_verdict.limit
        verdict = gate.run(client, name, manifest.deployment.task, probes, limit)
    if as_json:
        options.print_json(verdict.model_dump())
    if verdict.failure:
        raise SlipwayError(
            f"{name} failed the gate on {verdict.failure}. "
            f"Build it again{' with these --samples' if samples else ''}."
        )
    if not as_json:
        click.echo(f"{name} passed: {_summary(verdict, manifest)}.")
