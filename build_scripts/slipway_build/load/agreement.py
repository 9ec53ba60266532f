"""Whether an answer given under load is the one that the same call gets alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slipway import Client, Completion, Decision, Page, Ranked
from slipway.soundness import Arguments, require
from slipway_build.tasks import Comparison, classify, decide, embed, rerank, tensor
from slipway_build.tensor.comparing import SAMPLED_LIMIT

# Each of two answers may be the gate's limit from the source's. Their distance is then twice
# that, and 1 - cosine goes with its square.
_SLACK = 4
# A doubtful character may be read either way in another batch.
_OCR_CHARACTERS, _OCR_SHARE = 2, 0.05
# In nats. Rounding may swap two tokens that are nearer than this.
_NEAR_TIE = 1.0
_DIFFERS = (
    "The answer differs from the one that the same input got before. "
    "If the model got a new version meanwhile, that is why: pass --no-compare."
)


def check(task: str, answer: Any, before: Any) -> None:
    """Both are sound, and answer the same call."""
    if task == "ocr":
        require(_pages_agree(answer, before), _DIFFERS)
    else:
        limit = _SLACK * {"embed": embed.LIMIT, "tensor": SAMPLED_LIMIT}.get(task, classify.LIMIT)
        errors, failure = _compare(task, answer, before, limit)
        require(not failure and (errors <= limit).all(), _DIFFERS)


def _compare(task: str, answer: Any, before: Any, limit: float) -> Comparison:
    """The gate's own comparison, with `before` as the reference."""
    match task:
        case "embed":
            return embed.compare(answer, before, limit)
        case "rerank":
            return rerank.compare(answer, _by_document(before), limit)
        case "classify":
            return classify.compare(answer, [decision.scores for decision in before], limit)
        case "decide":
            return decide.compare(answer, list(map(_by_question, before)), limit)
        case _:
            return tensor.compare(answer, [before, False], limit)


def _by_document(ranking: Sequence[Ranked]) -> list[rerank.Expected]:
    # A server does not say which its scores are.
    are_probabilities = all(0 <= ranked.score <= 1 for ranked in ranking)
    in_order = sorted(ranking, key=lambda ranked: ranked.index)
    return [rerank.Expected(ranked.score, are_probabilities) for ranked in in_order]


def _by_question(decisions: dict[str, Decision]) -> dict[str, dict[str, float]]:
    return {question: decision.scores for question, decision in decisions.items()}


def _pages_agree(pages: Sequence[Page], before: Sequence[Page]) -> bool:
    from rapidfuzz.distance import Levenshtein

    return len(pages) == len(before) and all(
        Levenshtein.distance(page.text, other.text)
        <= max(_OCR_CHARACTERS, _OCR_SHARE * len(other.text))
        for page, other in zip(pages, before, strict=True)
    )


def check_replay(client: Client, model: str, arguments: Arguments, answer: Completion) -> None:
    """Ask again for a greedy completion. The two may part only where the model was in doubt."""
    alone = client.generate(model, **arguments)
    pairs = enumerate(zip(answer.token_ids, alone.token_ids, strict=False))
    place = next((place for place, (one, other) in pairs if one != other), None)
    if place is None:
        require(answer.text == alone.text, _DIFFERS)
        return
    shared = client.generate(model, **{**arguments, "max_tokens": place}).text if place else ""
    (logprobs,) = client.logprobs(model, [arguments["prompt"] + shared])
    given, wanted = (np.take(logprobs[0], one.token_ids[place]) for one in (answer, alone))
    # Text may be cut into other tokens than it was written in. The model is then asked another
    # question, and its answer says nothing of these two.
    if wanted >= logprobs.max() - _NEAR_TIE / 2:
        require(given >= wanted - _NEAR_TIE, _DIFFERS)
