"""The calls on a `generate` model."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipway import sampling, wire
from slipway.calls import Call, check_list
from slipway.results import Completion
from slipway.sampling import Prompt
from slipway.wire import Floats, Request, Tensors


def generate(
    model: str, prompt: Prompt, options: Mapping[str, Any], stream: bool
) -> Call[Completion]:
    def merge(responses: Sequence[Tensors]) -> Completion:
        last = responses[-1]
        return Completion(
            text="".join(map(piece, responses)),
            token_ids=last["token_ids"].tolist(),
            finish_reason=last["finish_reason"][0].decode(),
            prompt_tokens=int(last["num_input_tokens"][0]),
        )

    inputs = {
        **_prompt(prompt),
        "sampling_parameters": wire.bytes_tensor([json.dumps(sampling.check(options)).encode()]),
        "stream": np.array([stream]),
        "exclude_input_in_output": np.array([True]),
    }
    return Call(model, "generate", [Request(inputs)], merge)


def piece(response: Tensors) -> str:
    return str(response["text_output"][0].decode())


def logprobs(
    model: str, prompts: Iterable[Prompt], last: int, stepwise: bool
) -> Call[list[Floats]]:
    def merge(responses: Sequence[Tensors]) -> list[Floats]:
        return [np.require(response["logprobs"], requirements="W") for response in responses]

    check_list("prompts", prompts, "strings, or of lists of messages")
    wire.check_counts(last=last)
    asked = {"logprobs_of_last": np.array([last], np.int32), "stream": np.array([stepwise])}
    return Call(model, "generate", [Request({**_prompt(p), **asked}) for p in prompts], merge)


def _prompt(prompt: Prompt) -> dict[str, NDArray[Any]]:
    if isinstance(prompt, str):
        return {"text_input": wire.bytes_tensor([wire.encode_text("prompt", prompt)])}
    messages = json.dumps(sampling.check_messages(prompt), ensure_ascii=False)
    return {"messages": wire.bytes_tensor([wire.encode_text("messages", messages)])}
