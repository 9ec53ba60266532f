"""config.pbtxt, through Triton's own protobuf."""

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from slipway import wire
from slipway.errors import SlipwayError
from slipway_backend.manifest import Manifest

FILE_NAME = "config.pbtxt"
MODEL_PY = "from slipway_backend.triton import TritonPythonModel  # noqa: F401\n"


def render(version: int, manifest: Manifest) -> str:
    """The config that serves `version`. It has no `name`, so the model's folder may be renamed."""
    deployment = manifest.deployment
    contract = wire.CONTRACTS[deployment.task]
    config = model_config_pb2.ModelConfig(backend="python", max_batch_size=0)
    config.version_policy.specific.versions.append(version)
    for tensors, specs in ((config.input, contract.inputs), (config.output, contract.outputs)):
        for spec in specs:
            datatype = "STRING" if spec.datatype == "BYTES" else spec.datatype
            tensors.add(name=spec.name, data_type=f"TYPE_{datatype}", dims=spec.dims)
    config.instance_group.add(kind="KIND_CPU", count=1)
    # No dynamic_batching: the backend batches and bounds its own queue. In front of a model that
    # returns at once, Triton 2.51's batcher also misses wake-ups and stalls for 0.5 s at a time.
    described = {**deployment.model_dump(), "source": manifest.source}
    for key in wire.DESCRIPTION_KEYS:
        config.parameters[key].string_value = described[key]
    return str(text_format.MessageToString(config))


def served_version(text: bytes) -> int | None:
    """The version that a config of ours serves, or None if the config is someone else's."""
    try:
        config = text_format.Parse(text, model_config_pb2.ModelConfig(), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise SlipwayError(f"{FILE_NAME} is corrupt: {error}") from None
    versions = config.version_policy.specific.versions
    is_ours = len(versions) == 1 and all(key in config.parameters for key in wire.DESCRIPTION_KEYS)
    return int(versions[0]) if is_ours else None
