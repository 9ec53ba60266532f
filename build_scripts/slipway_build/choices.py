"""The engines and precisions that a build tries on this machine."""

from slipway.errors import SlipwayError
from slipway_backend import engines, gpu
from slipway_backend.engines import ENGINES
from slipway_backend.manifest import Precision
from slipway_build.recipe import Recipe
from slipway_build.tasks import Choice

_SOURCES = {
    "paddle": "Paddle inference models",
    "windows": "GLiNER2 checkpoints",
    "traced": "PyTorch checkpoints",
}


def check_target(recipe: Recipe) -> None:
    if recipe.gpu is None:
        return
    cards = gpu.devices()
    if not cards:
        raise SlipwayError(
            "--target gpu found no NVIDIA GPU here, and a model is published only once it has "
            "passed the gate on its own device. On a machine with the GPU that will serve it, and "
            "inside the Triton image that will, run: pip install '.[build,tensorrt]', then this "
            "same command."
        )
    if recipe.gpu >= len(cards):
        listed = ", ".join(f"{card.index} ({card.name})" for card in cards)
        raise SlipwayError(f"device is {recipe.gpu}; this machine's GPUs are {listed}.")


def for_recipe(recipe: Recipe, graph_kinds: set[str]) -> list[Choice]:
    if recipe.engine and (obstacle := _obstacle(recipe.engine, recipe, graph_kinds)):
        raise SlipwayError(f"{recipe.engine} {obstacle}.")
    fitting = [name for name in ENGINES if not _obstacle(name, recipe, graph_kinds)]
    names = [recipe.engine] if recipe.engine else list(filter(engines.version, fitting))
    offered = {name: _precisions(name, recipe, graph_kinds) for name in names}
    choices = [Choice(e, p) for e in names for p in offered[e] if recipe.precision in (None, p)]
    if not choices:
        offers = "; ".join(f"{e} has {', '.join(offered[e]) or 'nothing'}" for e in names)
        wanted = f"{recipe.engine or 'No engine'} {'cannot' if recipe.engine else 'can'} run"
        raise SlipwayError(
            f"{wanted} {recipe.precision or 'this'} on this machine's "
            f"{(recipe.target or 'cpu').upper()}: {offers or 'none is installed'}."
        )
    return choices


def _obstacle(engine: str, recipe: Recipe, graph_kinds: set[str]) -> str | None:
    facts = ENGINES[engine]
    if (recipe.target or "cpu") not in facts.targets:
        return f"runs only with --target {facts.targets[0]}"
    if graph_kinds == {"decoder"} and "decoder" not in facts.reads:
        able = " and ".join(name for name in ENGINES if "decoder" in ENGINES[name].reads)
        return f"cannot run a language model; {able} can"
    if graph_kinds.isdisjoint(facts.reads):
        return f"runs only {_SOURCES[facts.reads[0]]}, and the source is not one"
    if recipe.is_split and not facts.native:
        native = " and ".join(name for name in ENGINES if ENGINES[name].native)
        return f"has no split layout; {native} do"
    return None


def _precisions(engine: str, recipe: Recipe, graph_kinds: set[str]) -> list[Precision]:
    # A decoder's precision is its weights'. PyTorch widens some too slowly to be worth a try.
    if "decoder" in graph_kinds and (engine == "openvino" or recipe.precision):
        return ["f32", "f16", "bf16", "int8"]
    # A native model cannot fall back to fp32 when it is moved to a CPU that lacks its precision.
    if recipe.is_split and recipe.gpu is None and not recipe.precision:
        return ["f32"]
    return engines.get(engine).precisions(recipe.gpu)
