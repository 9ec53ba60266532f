"""Finds the files of a ready-made graph."""

import os
from dataclasses import dataclass
from pathlib import Path

from slipway.errors import SlipwayError
from slipway_build.paddle import folder as paddle_folder
from slipway_build.paddle.folder import PaddleModel

# PaddleX's name, then everyone else's.
_USUAL_NAMES = ("inference.onnx", "model.onnx")


@dataclass(frozen=True)
class OnnxModel:
    graph: Path
    # The files that it keeps weights in.
    data: list[Path]
    # PaddleX's inference.yml.
    settings: Path | None

    @property
    def files(self) -> list[Path]:
        return [file for file in (self.graph, *self.data, self.settings) if file]


GraphFiles = OnnxModel | PaddleModel


def find(path: Path) -> GraphFiles | None:
    """The graph that a file is or a folder holds. None for a folder with no graph."""
    # Paddle's own files come first: PaddleX leaves a stale inference.onnx beside them.
    if paddle := paddle_folder.find(path):
        return paddle
    files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    graphs = [file for file in files if file.suffix.lower() == ".onnx" and file.is_file()]
    if not graphs and (ascend := [file for file in files if file.suffix.lower() == ".om"]):
        raise SlipwayError(
            f"{ascend[0]} is compiled for an Ascend NPU, which Slipway cannot run, so pass the "
            "ONNX or Paddle model that it was made from."
        )
    if not graphs and path.is_file():
        raise SlipwayError(
            f"{path} is not an .onnx file or a Paddle program. For a checkpoint, pass its folder."
        )
    graphs = [file for file in graphs if file.name in _USUAL_NAMES][:1] or graphs
    if len(graphs) > 1:
        names = ", ".join(file.name for file in graphs)
        raise SlipwayError(f"{path} has several ONNX files: {names}. Pass one of them.")
    return read_onnx(graphs[0]) if graphs else None


def read_onnx(graph: Path) -> OnnxModel:
    """Fails unless the file parses and its weights are beside it and whole."""
    import onnx
    from google.protobuf.message import DecodeError

    paddle_folder.refuse_lfs_pointer(graph)
    try:
        model = onnx.load(graph, format="protobuf", load_external_data=False)
        # A file that was cut between two fields still parses. Opsets come after the graph.
        if not model.graph.output or not model.opset_import:
            raise DecodeError("it has no graph, or no operator set")
        ends: dict[str, int] = {}
        for tensor in onnx.external_data_helper._get_all_tensors(model):
            if onnx.external_data_helper.uses_external_data(tensor):
                place = {entry.key: entry.value for entry in tensor.external_data}
                end = int(place.get("offset", 0)) + int(place.get("length", 0))
                ends[place["location"]] = max(end, ends.get(place["location"], 0))
    except (DecodeError, KeyError, ValueError) as error:
        raise SlipwayError(
            f"{graph} is truncated, corrupt or not ONNX: {error}. Copy or export it again."
        ) from None
    data = [_data_file(graph, location, ends[location]) for location in sorted(ends)]
    return OnnxModel(graph, data, paddle_folder.settings_of(graph))


def _data_file(graph: Path, location: str, size: int) -> Path:
    inside = os.path.normpath(location)
    # A model must not be able to make the build read, and then publish, any file that it names.
    if os.path.isabs(inside) or inside.split(os.sep)[0] == os.pardir:  # noqa: PTH117, PTH206
        raise SlipwayError(f"{graph} keeps weights in {location!r}, outside its own folder.")
    file = graph.parent / inside
    if not file.is_file():
        raise SlipwayError(f"{graph} keeps its weights in {location!r}, which is not beside it.")
    paddle_folder.refuse_lfs_pointer(file)
    if file.stat().st_size < size:
        raise SlipwayError(
            f"{file} is truncated: it has {file.stat().st_size:,} bytes, and {graph.name} reads "
            f"{size:,}. Copy it again."
        )
    return file
