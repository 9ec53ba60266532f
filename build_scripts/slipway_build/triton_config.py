"""config.pbtxt, through Triton's own protobuf."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from google.protobuf import text_format
from pydantic import TypeAdapter
from tritonclient.grpc import model_config_pb2

from slipway import signature, wire
from slipway.errors import SlipwayError
from slipway.signature import Signature
from slipway.wire import TensorSpec
from slipway_backend.manifest import GRAPH_PARAMETER, Deployment, Manifest
from slipway_build import native_config
from slipway_build.native_config import Config

FILE_NAME = "config.pbtxt"
MODEL_PY = "from slipway_backend.triton import TritonPythonModel  # noqa: F401\n"
# Marks a native model that is one graph of another model.
_PART_PARAMETER = "part_of"


def render(version: int, manifest: Manifest, parts: Mapping[str, str]) -> str:
    """The config that serves `version`. It has no `name`, so the model's folder may be renamed.

    `parts` names the native model of each of its graphs.
    """
    deployment = manifest.deployment
    tensors = signature_of(deployment)
    if deployment.has_front:
        # No dynamic_batching: the backend batches and bounds its own queue. In front of a model
        # that returns at once, Triton 2.51's batcher also misses wake-ups and stalls for 0.5 s.
        config = model_config_pb2.ModelConfig(backend="python", max_batch_size=0)
        config.instance_group.add(kind="KIND_CPU", count=1)
        contract = tensors or wire.CONTRACTS[deployment.task]
        _add_tensors(config, contract.inputs, contract.outputs)
        if wire.CONTRACTS[deployment.task].streams:
            config.model_transaction_policy.decoupled = True
            for tensor in config.input:
                tensor.optional = True
    else:
        config = _native(deployment, *deployment.native)
    described = {**deployment.model_dump(), "source": manifest.source}
    parameters = {key: described[key] for key in wire.DESCRIPTION_KEYS}
    parameters |= {GRAPH_PARAMETER + role: part for role, part in parts.items()}
    if tensors:
        parameters[signature.PARAMETER] = tensors.to_json()
    config.version_policy.specific.versions.append(version)
    return _text(config, parameters)


def render_part(name: str, deployment: Deployment, role: str) -> str:
    described = {"engine": deployment.engine, "precision": deployment.precision}
    return _text(_native(deployment, role), {**described, _PART_PARAMETER: name})


def signature_of(deployment: Deployment) -> Signature | None:
    """The model's own tensors, if its task's contract does not fix them."""
    own = deployment.settings.get(signature.PARAMETER)
    return TypeAdapter(Signature).validate_python(own) if own else None


def _native(deployment: Deployment, role: str) -> Config:
    config, graph = native_config.make(deployment, role), deployment.native[role]
    _add_tensors(config, graph.inputs, graph.outputs)
    return config


def _add_tensors(
    config: Config, inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]
) -> None:
    for tensors, specs in ((config.input, inputs), (config.output, outputs)):
        for spec in specs:
            datatype = "STRING" if spec.datatype == "BYTES" else spec.datatype
            dims = spec.dims[1:] if config.max_batch_size else spec.dims
            tensors.add(name=spec.name, data_type=f"TYPE_{datatype}", dims=dims)


def _text(config: Config, parameters: Mapping[str, str]) -> str:
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    return str(text_format.MessageToString(config))


def read(model: Path) -> Config:
    """An empty config if the folder has none."""
    config = model_config_pb2.ModelConfig()
    if not (model / FILE_NAME).is_file():
        return config
    try:
        return text_format.Parse((model / FILE_NAME).read_bytes(), config, allow_unknown_field=True)
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise SlipwayError(
            f"{model}: {FILE_NAME} is corrupt: {error}. Delete it and build again."
        ) from None


def served_version(config: Config) -> int | None:
    """The version that a config of ours serves, or None if the config is someone else's."""
    versions = config.version_policy.specific.versions
    is_ours = len(versions) == 1 and all(key in config.parameters for key in wire.DESCRIPTION_KEYS)
    return int(versions[0]) if is_ours else None


def parts(config: Config) -> dict[str, str]:
    """The native model of each graph, by role."""
    return {
        key.removeprefix(GRAPH_PARAMETER): value.string_value
        for key, value in config.parameters.items()
        if key.startswith(GRAPH_PARAMETER)
    }


def owner(config: Config) -> str | None:
    """The model that this one was built as a part of."""
    is_part = _PART_PARAMETER in config.parameters
    return config.parameters[_PART_PARAMETER].string_value if is_part else None
