"""One request's way through the generator and the codec."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import count
from typing import Any

import numpy as np

from slipway.wire import Floats, Tensors
from slipway_backend.generate.sampler import Sampler
from slipway_backend.music.codec import HOP, LATENTS_A_FRAME, OVERLAP, WINDOW, Codec, Flow, fade_in
from slipway_backend.music.generator import Codes, Draft
from slipway_backend.music.layout import CodecLayout, GeneratorLayout


class Song:
    def __init__(
        self,
        layouts: tuple[GeneratorLayout, CodecLayout],
        options: dict[str, Any],
        prompt: list[int],
        length: int,
        given: Codes | None,
        emit: Callable[[Tensors], None] | None,
        cancelled: Callable[[], bool],
    ) -> None:
        """It has up to `length` frames. With no prompt, they are those `given`, [frames, books]."""
        (self._generator, self._codec), self._trace = layouts, options.get("trace")
        self._length, self._given, self._emit = length, given, emit
        self.cancelled, self.answer = cancelled, Future[Tensors]()
        self.queued_at = time.monotonic()
        self.draft = Draft(prompt, options["guidance"], self._choose)
        self.positions, self.is_written = len(prompt) + length, not prompt
        steps = 0 if self._trace == "waveform" else options["codec_steps"]
        self._flow = Flow(steps, options["codec_guidance"], options["seed"])
        self._sampler = Sampler((), options["temperature"], options["top_k"], seed=options["seed"])
        # The generator has a code or so that is neither an end nor in the codec's table.
        last_barred = None if options["ignore_eos"] else self._generator.end_code
        self._barred = slice(self._codec.codes, last_barred)
        self._unsent: dict[str, list[Any]] = {"codes": [], "audio": [], "trace": []}
        self._awaited, self._reason = WINDOW, "length"
        if given is not None and not prompt:
            self.draft.frames += [*given]
            self._send("codes", given.T)

    @property
    def can_render(self) -> bool:
        return self.is_written or len(self.draft.frames) >= self._awaited

    def add(self, frame: Codes) -> None:
        if frame.max() >= self._generator.end_code:
            self.is_written, self._reason = True, "stop"
            return
        self.draft.frames.append(frame)
        self.is_written = len(self.draft.frames) == self._length
        self._send("codes", frame[:, None])

    def render(self, codec: Callable[[], Codec]) -> Iterator[None]:
        """Does a little at each turn. It may be given one only when it `can_render`."""
        if self._trace == "logits":
            return
        hop_samples = HOP * LATENTS_A_FRAME * self._codec.latent_samples
        latents, held = None, np.zeros((2, 0), np.float32)
        for window in count():
            left = len(codes := np.array(self.draft.frames)) - window * HOP
            if left <= (OVERLAP if window else 0):
                break
            latents = yield from codec().solve(codes, window, latents, self._flow)
            if self._trace == "latents":
                self._unsent["trace"].append(latents)
            else:
                audio = yield from codec().sound(latents, min(WINDOW, left))
                fade_in(audio, held)
                self._send("audio", audio[:, :hop_samples])
                held = audio[:, hop_samples:]
            self._awaited += HOP
            yield
        self._unsent["audio"].append(held)

    def result(self) -> Tensors:
        """All that was not sent ahead."""
        no_codes = np.zeros((self._generator.books, 0), np.int32)
        traced = self._unsent["trace"]
        rows = self._generator.books if self._trace == "logits" else WINDOW * LATENTS_A_FRAME
        return {
            **self._piece("codes", np.hstack([no_codes, *self._unsent["codes"]])),
            "audio": np.hstack([np.zeros((2, 0), np.float32), *self._unsent["audio"]]),
            "finish_reason": np.array([self._reason.encode()], object),
            **({"trace": np.reshape(traced, (-1, rows, traced[0].shape[-1]))} if traced else {}),
        }

    def _choose(self, book: int, logits: Floats) -> int:
        if self._trace == "logits":
            self._unsent["trace"].append(logits.copy())
        if self._given is not None:
            return int(self._given[len(self.draft.frames), book])
        logits[self._barred] = -np.inf
        return self._sampler.choose(logits)

    def _send(self, name: str, array: Any) -> None:
        if self._emit:
            self._emit(self._piece(name, array))
        else:
            self._unsent[name].append(array)

    def _piece(self, name: str, array: Any) -> Tensors:
        return {
            "codes": np.zeros((self._generator.books, 0), np.int32),
            "audio": np.zeros((2, 0), np.float32),
            name: np.ascontiguousarray(array),
            "sample_rate": np.array([self._codec.sample_rate], np.int32),
            "seed": np.array([self._flow.seed], np.uint32),
        }
