"""What is made of a sequence's logits: its continuation, or the log-probabilities themselves."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from slipway.wire import Floats, Tensors, bytes_tensor
from slipway_backend.generate.sampler import Sampler
from slipway_backend.generate.transcript import Transcript


@dataclass
class Writer:
    sampler: Sampler
    transcript: Transcript
    prompt_tokens: int
    max_tokens: int
    end_tokens: Collection[int]
    # Sends a response ahead of the last, if the text is streamed.
    emit: Callable[[Tensors], None] | None
    unsent: list[str]
    on_token: Callable[[], None]
    ids: list[int] = field(default_factory=list)
    reason: str = "length"

    def take(self, logits: Floats) -> int | None:
        self.ids.append(token := self.sampler.choose(logits[-1]))
        self.on_token()
        if token not in self.end_tokens and (piece := self.transcript.add(token)):
            self.unsent.append(piece)
        if token in self.end_tokens or self.transcript.is_stopped:
            self.reason = "stop"
        if self.reason == "stop" or len(self.ids) == self.max_tokens:
            return None
        if self.emit and self.unsent:
            self.emit(_text(self.unsent.pop()))
        return token

    def result(self) -> Tensors:
        return {
            **_text("".join(self.unsent) + self.transcript.finish()),
            "finish_reason": bytes_tensor([self.reason.encode()]),
            "num_input_tokens": np.array([self.prompt_tokens], np.uint32),
            "num_output_tokens": np.array([len(self.ids)], np.uint32),
            "token_ids": np.array(self.ids, np.int32),
        }


def _text(piece: str) -> Tensors:
    return {"text_output": bytes_tensor([piece.encode()])}


class Scorer:
    def __init__(self, positions: int, vocabulary: int) -> None:
        self._logprobs, self._filled = np.empty((positions, vocabulary), np.float32), 0

    def take(self, logits: Floats) -> None:
        for row in logits:
            shifted = row - row.max()
            self._logprobs[self._filled] = shifted - np.log(np.exp(shifted).sum())
            self._filled += 1

    def result(self) -> Tensors:
        return {"logprobs": self._logprobs}
