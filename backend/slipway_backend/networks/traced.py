"""A traced PyTorch graph as plain data: calls of ATen operators, in its weights file's metadata.

PyTorch's own formats unpickle and evaluate what they hold. This one can only name operators.
"""

from pydantic import JsonValue

from slipway_backend.manifest import Record

SUFFIX = ".traced"
# An argument that JSON lacks is an object with one of these keys. It stands for an input, a weight
# or an earlier call's result; a float, which may be infinite; a constant such as `torch.float32`;
# or the device that the graph runs on.
VALUE, FLOAT, CONSTANT, DEVICE = "value", "float", "constant", "device"


class Call(Record):
    result: str
    # Such as `aten.linear.default`; or `mul`, for a function of sizes.
    operator: str
    args: list[JsonValue]
    kwargs: dict[str, JsonValue]
    # The values that no later call reads.
    frees: list[str]


class Traced(Record):
    inputs: list[str]
    calls: list[Call]
    # The output's name for callers. It is the last call's result.
    output: str
