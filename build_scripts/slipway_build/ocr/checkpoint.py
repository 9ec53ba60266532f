"""What a PP-OCR pipeline does in a build."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from slipway.errors import SlipwayError
from slipway.shapes import ShapeRange
from slipway.wire import Tensors
from slipway_backend.manifest import Deployment
from slipway_backend.ocr import tiles
from slipway_backend.ocr.recognition import WIDTHS
from slipway_backend.ocr.steps import DET, ORIENT, PIXELS, REC, Settings
from slipway_backend.tasks.ocr import MOST_ROWS
from slipway_build import local, worker
from slipway_build.gate import Probe
from slipway_build.gpu import profiles
from slipway_build.graphs.files import save
from slipway_build.ocr import graphs, samples
from slipway_build.ocr.parts import Part
from slipway_build.progress import step
from slipway_build.recipe import DEFAULT_QUEUE_REQUESTS, Recipe
from slipway_build.source import Source
from slipway_build.tasks import Choice, Evidence, Limits, Samples, Variant, Workload
from slipway_build.tasks.ocr import LIMIT, expected
from slipway_build.tensor.samples import spread

# With these, the gate reads about 10,000 characters.
_GATE_SEEDS, _GATE_LINES = range(6), 28
_CALIBRATION_SEEDS, _CALIBRATION_LINES = range(100, 110), 6
_CALIBRATION_CROPS = 160
# A line's start shows its typeface as well as all of it does.
_CALIBRATION_WIDTH = 512


class _Recorder:
    """Keeps the crops that the recogniser is given."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self.inputs: list[Tensors] = []

    def run(self, inputs: Tensors) -> Tensors:
        self.inputs += [
            {PIXELS: crop[None, :, :_CALIBRATION_WIDTH].copy()} for crop in inputs[PIXELS]
        ]
        return self._part.run(inputs)


class OcrCheckpoint:
    graph = "PP-OCR"

    def __init__(self, source: Source, recipe: Recipe) -> None:
        self._recipe, self.limit = recipe, recipe.tolerance or LIMIT
        with ExitStack() as opened:
            self._parts = {role: Part(role, part, opened) for role, part in source.parts.items()}
            self._settings = self._read_settings()
            self._opened = opened.pop_all()
        self.reference = " and ".join(sorted({p.origin.reference for p in self._parts.values()}))
        self._press = samples.press(self._settings.alphabet)
        self._files = samples.read(Path(recipe.samples)) if recipe.samples else []
        self._own = Samples.split(self._files, identity=bytes)

    def evidence(self) -> Evidence:
        pages = samples.rendered(self._press, _GATE_SEEDS, _GATE_LINES)
        bundled = [
            self._probe("the bundled pages", pages + samples.extremes(self._press)),
            self._probe("a page alone", pages[:1]),
        ]
        if not any(bundled[0].expected):
            raise SlipwayError(
                "The parts read nothing on any test page. Check that they are trained PP-OCR "
                "models, and that each inference.yml is its model's own."
            )
        own = [self._probe("your samples", self._own.gate)] if self._files else []
        return Evidence(bundled + own, bundled)

    def sample_probes(self) -> list[Probe]:
        return [self._probe("your samples", self._files)]

    def settings(self) -> dict[str, Any]:
        return self._settings.model_dump(mode="json")

    def notes(self) -> dict[str, str]:
        return {"Alphabet": f"{len(self._settings.alphabet) - 1:,} characters"}

    def workload(self) -> Workload:
        files = spread(self._own.gate, 4) or samples.rendered(self._press, (200, 201), 10)
        return Workload([{"images": [file], "max_pages": 1} for file in files], len(files))

    def export(self, folder: Path, choices: Collection[Choice]) -> dict[Choice, Variant | str]:
        plain = {role: f"{role}.onnx" for role in self._parts}
        with step("Writing the graphs"):
            for role, part in self._parts.items():
                save(graphs.served(part), folder / plain[role])
        limits = {role: _limits(part) for role, part in self._parts.items()}
        forms: dict[bool, dict[str, str] | str] = {False: plain}
        if any(choice.precision == "int8" for choice in choices):
            try:
                forms[True] = {**plain, REC: self._int8(folder / plain[REC]).name}
            except SlipwayError as error:
                forms[True] = str(error)
        return {
            choice: form
            if isinstance(form := forms[choice.precision == "int8"], str)
            else Variant(
                form, plain, [], limits, gains_from_width=True, narrow_graphs=(REC, ORIENT)
            )
            for choice in choices
        }

    def close(self) -> None:
        self._opened.close()

    def _read_settings(self) -> Settings:
        finding, orient = self._parts[DET].description.PostProcess, self._parts.get(ORIENT)
        return Settings(
            alphabet=self._parts[REC].alphabet(),
            line_height=self._parts[REC].size[0],
            threshold=finding.thresh,
            box_threshold=finding.box_thresh,
            unclip_ratio=finding.unclip_ratio,
            orient_size=orient.size if orient else None,
            queue_requests=self._recipe.queue_requests or DEFAULT_QUEUE_REQUESTS,
        )

    def _probe(self, label: str, files: Sequence[bytes], **runners: _Recorder) -> Probe:
        """The reference is the served pipeline around the sources' own graphs."""
        arguments: dict[str, Any] = {"images": list(files), "max_pages": samples.MOST_PAGES}
        # One stream, since a source answers one call at a time.
        deployment = Deployment(
            task="ocr",
            engine="",
            precision="f32",
            graphs={},
            f32_graphs={},
            streams=1,
            settings=self.settings() | {"queue_requests": DEFAULT_QUEUE_REQUESTS},
        )
        with local.load(Path(), deployment, {**self._parts, **runners}) as caller:
            pages = caller.ocr("reference", **arguments)
        return Probe(label=label, arguments=arguments, expected=expected(pages))

    def _int8(self, graph: Path) -> Path:
        """The recogniser's 1x1 convolutions and classifier. The detector would gain nothing."""
        from slipway_build.int8 import convolutions  # loads PyTorch

        target, recorder = graph.with_suffix(".int8.onnx"), _Recorder(self._parts[REC])
        with step("Calibrating int8"):
            bundled = samples.rendered(self._press, _CALIBRATION_SEEDS, _CALIBRATION_LINES)
            crops = []
            for files in filter(None, (bundled, spread(self._own.calibration, 8))):
                self._probe("calibration", files, rec=recorder)
                crops += spread(recorder.inputs, _CALIBRATION_CROPS)
                recorder.inputs = []
            worker.call(convolutions.write, graph, target, crops, self._recipe.gpu is not None)
        return target


def _limits(part: Part) -> Limits:
    height, width = part.size
    shapes = {
        DET: [
            (1, *map(min, *tiles.SHAPES)),
            (1, 416, 608),
            (1, *map(max, *tiles.SHAPES)),
        ],
        REC: [(1, height, WIDTHS[0]), (4, height, 768), (MOST_ROWS, height, WIDTHS[-1])],
        ORIENT: [(rows, height, width) for rows in (1, 4, MOST_ROWS)],
    }
    span = ShapeRange(*((*shape, 3) for shape in shapes[part.role]))
    return Limits(profiles.split({PIXELS: span}, batched=part.role != DET))
