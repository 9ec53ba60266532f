"""What must hold of an answer, whatever the model: its count, its ranges and its end."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from slipway import composing
from slipway.errors import SlipwayError
from slipway.results import Completion, Decision, Page, Ranked, Song
from slipway.wire import Floats, Tensors

Arguments = Mapping[str, Any]


class WrongAnswer(SlipwayError):
    """The server answered, and the answer cannot be right."""


def require(holds: object, fault: str) -> None:
    """`fault` should hold no figures, since Locust lists each different message."""
    if not holds:
        raise WrongAnswer(fault)


def check(method: str, arguments: Arguments, answer: Any) -> None:
    """Of a `Client` method's result. That of a stream is the list of its pieces."""
    match method:
        case "embed":
            _check_vectors(answer, arguments["texts"])
        case "rerank":
            _check_ranking(answer, arguments["documents"])
        case "classify":
            _check_count(answer, arguments["texts"])
            _check_decisions(answer)
        case "decide":
            _check_count(answer, arguments["texts"])
            _check_decisions(decision for found in answer for decision in found.values())
        case "ocr":
            _check_pages(answer, arguments["images"])
        case "generate":
            _check_completion(answer, arguments)
        case "music" | "stream_music":
            _check_song([answer] if method == "music" else answer, arguments)
        case "infer":
            _check_outputs(answer)


def _check_count(answers: Sized, items: object) -> None:
    if isinstance(items, Sized):  # an iterator is used up by now
        require(len(answers) == len(items), "There is not one answer for each item.")


def _check_vectors(vectors: Floats, texts: object) -> None:
    _check_count(vectors, texts)
    require(np.isfinite(vectors).all(), "A vector is not finite.")
    require(vectors.any(axis=1).all(), "A vector is all zeros.")


def _check_ranking(ranking: Sequence[Ranked], documents: object) -> None:
    _check_count(ranking, documents)
    require(np.isfinite([ranked.score for ranked in ranking]).all(), "A score is not finite.")


def _check_decisions(decisions: Iterable[Decision]) -> None:
    shares = (share for decision in decisions for share in decision.scores.values())
    require(all(0 <= share <= 1.001 for share in shares), "A probability is not from 0 to 1.")


def _check_pages(pages: Sequence[Page], images: object) -> None:
    _check_count({page.index for page in pages}, images)
    scores = (line.score for page in pages for line in page.lines)
    require(all(0 <= score <= 1.001 for score in scores), "A line's score is not from 0 to 1.")


def _check_completion(completion: Completion, arguments: Arguments) -> None:
    written, most = len(completion.token_ids), arguments.get("max_tokens")
    if most is not None:
        require(written <= most, "It wrote more than max_tokens.")
        may_stop = arguments.get("stop") or not arguments.get("ignore_eos")
        has_stopped = may_stop and completion.finish_reason == "stop"
        require(has_stopped or written == most, "It ended short of max_tokens.")


def _check_song(pieces: Sequence[Song], arguments: Arguments) -> None:
    frames = sum(piece.codes.shape[1] for piece in pieces)
    samples = sum(piece.audio.shape[1] for piece in pieces)
    if arguments.get("ignore_eos") and arguments.get("codes") is None:
        asked = composing.frames(arguments.get("seconds") or composing.DEFAULTS["seconds"])
        require(frames == asked, "The song is not as long as was asked.")
    a_frame = pieces[-1].sample_rate * composing.FRAME_MS // 1000
    require(samples == frames * a_frame, "The audio is not as long as its codes.")
    require(all(np.isfinite(piece.audio).all() for piece in pieces), "The audio is not finite.")
    require(not samples or any(piece.audio.any() for piece in pieces), "The audio is all zeros.")


def _check_outputs(outputs: Tensors) -> None:
    floats = (array for array in outputs.values() if array.dtype.kind == "f")
    require(not any(np.isnan(array).any() for array in floats), "An output holds NaN.")
