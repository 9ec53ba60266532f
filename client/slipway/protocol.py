"""Requests, responses and errors in the messages of Triton's gRPC service."""

import json
import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import (
    deserialize_bytes_tensor,
    np_to_triton_dtype,
    serialize_byte_tensor,
    triton_to_np_dtype,
)

from slipway import wire
from slipway.calls import Call
from slipway.errors import (
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    SlipwayError,
    TurnedAway,
    Unavailable,
)
from slipway.resending import Answer
from slipway.results import ModelStatus
from slipway.signature import PARAMETER, Signature

# tritonclient ships no types for its protobuf messages.
Message = Any

INFER_METHOD = "/inference.GRPCInferenceService/ModelInfer"
STREAM_METHOD = "/inference.GRPCInferenceService/ModelStreamInfer"
# Triton's own refusals, in a stream.
_REFUSALS = re.compile(r"unknown model|unexpected inference|expected \d+ inputs|invalid input")
# Triton's words, under any status, while it stops; and when it has lost a model's process.
_STOPPING = re.compile(
    r"Request for unknown model: .* (has no available versions|is not at ready state)"
    r"|Server not ready|Server is stopping"
)
_LOST = re.compile(r"(Failed to process the request\(s\) for model .*)?Stub process .* not healthy")
# A field's number, and 2 for one that gives its length.
_RAW_INPUT_TAG = bytes([service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | 2])
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param"}


def encode(call: Call[Any], request: wire.Request) -> bytes:
    """A serialised ModelInferRequest."""
    message = service_pb2.ModelInferRequest(model_name=call.model)
    # Protobuf would copy each array four times. A field may follow its message instead.
    contents: list[bytes | memoryview] = []
    for name, array in request.inputs.items():
        message.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        if array.dtype == object:
            raw = serialize_byte_tensor(array).item() if array.size else b""
        else:
            raw = np.ravel(array).view(np.uint8).data
        contents += [_RAW_INPUT_TAG, _varint(len(raw)), raw]
    # Naming the outputs makes Triton refuse a model of another task before it does any work.
    for output in wire.CONTRACTS[call.task].outputs:
        message.outputs.add(name=output.name)
    for name, value in request.options.items():
        setattr(message.parameters[name], _PARAMETER_FIELDS[type(value)], value)
    return b"".join([message.SerializeToString(), *contents])


def _varint(number: int) -> bytes:
    *lower, top = (number >> shift & 0x7F for shift in range(0, max(1, number.bit_length()), 7))
    return bytes([*(group | 0x80 for group in lower), top])


def decode(response: Message) -> wire.Tensors:
    tensors = {}
    for output, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        if output.datatype == "BYTES":
            flat = deserialize_bytes_tensor(raw)
        else:
            flat = np.frombuffer(raw, triton_to_np_dtype(output.datatype))
        tensors[output.name] = flat.reshape(output.shape)
    return tensors


def answer(response: Message) -> Answer:
    return Answer(response.model_version, decode(response))


def decode_streamed(message: Message) -> wire.Tensors:
    """An error in a stream is only words. Asked for a status too, Triton 2.51 can crash."""
    if not (words := message.error_message):
        return decode(message.infer_response)
    if outage := _outage(words):
        raise outage
    if words.startswith(wire.INVALID) or _REFUSALS.search(words):
        raise InvalidRequest(words.removeprefix(wire.INVALID))
    raise Overloaded(words) if wire.QUEUE_FULL in words else SlipwayError(words)


def _outage(words: str) -> Unavailable | None:
    if _STOPPING.match(words):
        return TurnedAway(f"The server is stopping, or the model is not ready. ({words})")
    if _LOST.match(words):
        return Unavailable(f"The server has lost the model's process. ({words})")
    return None


def check_ended(last: wire.Tensors | None) -> wire.Tensors:
    """A server that is stopping can close a stream in good order, with its answer unfinished."""
    if last is None or last.keys().isdisjoint({"finish_reason", "logprobs"}):
        raise Unavailable("The server closed the stream before its end.")
    return last


def model_status(statistics: Message, config: Message) -> ModelStatus:
    described = {key: config.parameters[key].string_value for key in wire.DESCRIPTION_KEYS}
    return ModelStatus(statistics.name, int(statistics.version), **described)


def activity_call(model: str, config: Message) -> Call[None] | None:
    """The smallest request that Triton hands to the model's process. None if it has none."""
    if config.backend != "python" or "task" not in config.parameters:
        return None
    inputs = {}
    for tensor in config.input:
        if not tensor.optional:
            name = model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_")
            shape = [max(0, size) for size in tensor.dims]
            blank = b"" if name == "STRING" else 0
            inputs[tensor.name] = np.full(shape, blank, wire.DTYPES.get(name, object))
    request = wire.Request(inputs, {wire.ACTIVITY: True})
    return Call(model, config.parameters["task"].string_value, [request], lambda _: None)


def activity(refusal: InvalidRequest) -> wire.Activity | None:
    """None from a backend that does not know the option."""
    if not str(refusal).startswith(wire.ACTIVITY):
        return None
    found = json.loads(str(refusal).removeprefix(wire.ACTIVITY))
    return wire.Activity(*(found[field.name] for field in fields(wire.Activity)))


def translate(error: grpc.RpcError, address: str, timeout: float) -> SlipwayError:
    details = error.details() or ""
    if outage := _outage(details):
        return outage
    match error.code():
        case grpc.StatusCode.INVALID_ARGUMENT | grpc.StatusCode.NOT_FOUND:
            return InvalidRequest(details)
        case grpc.StatusCode.UNIMPLEMENTED if "decoupled" in details:
            return InvalidRequest(details)
        case grpc.StatusCode.UNAVAILABLE if wire.QUEUE_FULL in details:
            return Overloaded(details)
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
            return Unavailable(
                f"The server at {address} is not available. Is `slipway serve` running? ({details})"
            )
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineExceeded(f"The server at {address} did not answer within {timeout:g} s.")
        case code:
            return SlipwayError(f"The server at {address} answered {code.name}: {details}")


def signature(config: Message) -> Signature | None:
    if PARAMETER not in config.parameters:
        return None
    return Signature.from_json(config.parameters[PARAMETER].string_value)


def no_signature(model: str) -> InvalidRequest:
    return InvalidRequest(f"Model {model!r} is not one of Slipway's tensor models.")


def explain(call: Call[Any], error: InvalidRequest, models: Sequence[ModelStatus]) -> SlipwayError:
    """Name the real cause if Triton refused a call for its model rather than for its content."""
    tasks = {model.name: model.task for model in models}
    if call.model not in tasks:
        return unknown_model(call.model, models)
    if (task := tasks[call.model]) and task != call.task:
        return InvalidRequest(f"Model {call.model!r} serves {task}, not {call.task}.")
    return error


def unknown_model(name: str, models: Sequence[ModelStatus]) -> InvalidRequest:
    served = ", ".join(model.name for model in models) or "no models"
    return InvalidRequest(f"Unknown model {name!r}; the server has {served}.")
