"""What HeartMuLa does in a build."""

import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from slipway.errors import SlipwayError
from slipway_backend.manifest import Deployment, Precision, Verdict
from slipway_backend.music import budget
from slipway_backend.music.layout import ESTIMATOR, GENERATOR
from slipway_backend.tasks.music import TOKENIZER, Settings
from slipway_build import worker, workspace
from slipway_build.decoders import memory
from slipway_build.decoders.checkpoint import ALL_CORES
from slipway_build.gate import Probe
from slipway_build.music import parts, probes
from slipway_build.music.files import Files
from slipway_build.progress import step
from slipway_build.recipe import Recipe
from slipway_build.source import Source
from slipway_build.tasks import Arguments, Choice, Evidence, Limits, Variant, Workload
from slipway_build.tasks.music import BUNDLED_SONGS, LIMIT, read_samples

_QUEUE_REQUESTS = 16
_TIMED_SECONDS, _TIMED_FRAMES = 0.72, 10
_PART_NAMES = {GENERATOR: "generator", ESTIMATOR: "codec"}

# For each part, the precisions that are still to be tried, the fastest first.
Ladders = Mapping[str, Sequence[Precision]]


class Music:
    reference = "Slipway's own graphs (its tests hold them to heartlib's outputs)"
    graph = "HeartMuLa"

    def __init__(self, source: Source, recipe: Recipe) -> None:
        if (recipe.streams or 1) > 1:
            raise SlipwayError(f"streams is {recipe.streams}; music has one, which songs share.")
        self._recipe, self.limit = recipe, recipe.tolerance or LIMIT
        found = parts.read(source)
        self._files = Files(found)
        self._settings = Settings(
            generator=found.generator,
            codec=found.codec,
            sizes=self._files.sizes,
            generator_mb=recipe.generator_mb,
            codec_mb=recipe.codec_mb,
            memory_saver=bool(recipe.memory_saver),
            queue_requests=recipe.queue_requests or _QUEUE_REQUESTS,
        )
        self._ladders = {role: self._ladder(role) for role in _PART_NAMES}
        self._reference: dict[str, Precision] = {**self._files.native, ESTIMATOR: "f32"}

        def size(role: str, precision: Precision) -> float:
            return float(getattr(self._files.sizes, role) * budget.WEIGHT_BYTES[precision])

        # The reference holds one part at a time.
        candidate = sum(size(role, ladder[0]) for role, ladder in self._ladders.items())
        largest = max(candidate, *(size(*part) for part in self._reference.items()))
        memory.require(source.label, largest + 2 * memory.BESIDES)

    def evidence(self) -> Evidence:
        bundled, own = read_samples(BUNDLED_SONGS), self._own_songs()
        return self._ask_reference(probes.evidence, bundled, own)

    def sample_probes(self) -> list[Probe]:
        return self._ask_reference(probes.of_samples, self._own_songs())

    def settings(self) -> dict[str, Any]:
        return self._settings.model_dump(mode="json")

    def notes(self) -> dict[str, str]:
        return {"Speed": f"an item is a frame, in a song of {_TIMED_FRAMES} with one codec step"}

    def workload(self) -> Workload:
        song = {"tags": "piano", "seconds": _TIMED_SECONDS, "ignore_eos": True, "codec_steps": 1}
        return Workload([song], _TIMED_FRAMES)

    def export(self, folder: Path, choices: Collection[Choice]) -> dict[Choice, Variant | str]:
        """A candidate takes minutes, so only the first engine is tried, until one passes."""
        engine = next(iter(choices)).engine
        variant = self._variant(folder, self._ladders)
        assert variant.precision
        return {Choice(engine, variant.precision): variant}

    def close(self) -> None:
        pass

    def _ladder(self, role: str) -> list[Precision]:
        recipe, settings = self._recipe, self._settings
        asked = (
            getattr(recipe, f"{_PART_NAMES[role]}_weights") or recipe.weights or recipe.precision
        )
        usual: list[Precision] = ["bf16", "f32"] if recipe.gpu is None else ["bf16", "f16", "f32"]
        # On a CPU the generator's time goes on reading weights, and the codec's on products.
        is_bound_by_memory = role == GENERATOR and recipe.gpu is None and recipe.engine != "torch"
        ladder: list[Precision] = ["int8", *usual] if is_bound_by_memory else usual
        if asked:
            others: dict[str, Precision] = {"native": self._files.native[role], "q8_0": "int8"}
            ladder = [others.get(asked) or cast(Precision, asked)]

        def check(precision: Precision) -> None:
            if role == GENERATOR:
                budget.cache_blocks(
                    settings.generator, settings.sizes, precision, recipe.generator_mb
                )
            else:
                budget.check_codec(settings.codec, settings.sizes, precision, recipe.codec_mb)

        def fits(precision: Precision) -> bool:
            try:
                check(precision)
            except SlipwayError:
                return False
            return True

        check(smallest := ladder[0] if asked else "int8")
        return list(filter(fits, ladder)) or [smallest]

    def _variant(self, folder: Path, ladders: Ladders) -> Variant:
        def safer(verdict: Verdict) -> Variant | None:
            role = GENERATOR if str(verdict.failure).startswith(probes.GENERATOR) else ESTIMATOR
            rest = ladders[role][1:]
            return self._variant(folder, {**ladders, role: rest}) if rest else None

        chosen = {role: ladder[0] for role, ladder in ladders.items()}
        with step("Writing the weights"):
            graphs = self._files.write(folder, chosen)
        named = (f"{_PART_NAMES[role]} {own}" for role, own in chosen.items())
        return Variant(
            graphs,
            {},
            [TOKENIZER],
            dict.fromkeys(graphs, Limits([])),
            narrowest_stream=ALL_CORES,
            detail=f"({', '.join(named).replace('int8', 'q8_0')})",
            safer=safer,
            precision=next((own for own in chosen.values() if own != "f32"), "f32"),
        )

    def _own_songs(self) -> list[Arguments]:
        path, column = self._recipe.samples, self._recipe.column
        return read_samples(Path(path), column) if path else []

    def _ask_reference[T](self, ask: Callable[..., T], *songs: list[Arguments]) -> T:
        """It is the served code on PyTorch, which widens the weights as it reads them."""
        with tempfile.TemporaryDirectory(dir=workspace.scratch_folder()) as name:
            graphs = self._files.write(Path(name), self._reference)
            unbounded = {"generator_mb": None, "codec_mb": None, "queue_requests": _QUEUE_REQUESTS}
            deployment = Deployment(
                task="music",
                engine="torch",
                precision="f32",
                graphs=graphs,
                f32_graphs={},
                settings=self.settings() | unbounded | {"memory_saver": True},
                narrowest_stream=ALL_CORES,
                gpu=self._recipe.gpu,
            )
            return worker.call(ask, Path(name), deployment, *songs)
