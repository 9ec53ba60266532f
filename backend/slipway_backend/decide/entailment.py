"""Zero-shot decisions by NLI: each label becomes a hypothesis, which the text may entail."""

from collections.abc import Sequence

from slipway import schema
from slipway.errors import InvalidRequest
from slipway.schema import Question
from slipway.wire import Floats, Request
from slipway_backend.manifest import Record
from slipway_backend.text.tokenizing import Item, Tokenizer

MAX_PAIRS = 4096
_PLACE = "{}"
_DEFAULT_HYPOTHESIS = f"This example is {_PLACE}."


class Classes(Record):
    """Which of the model's logits are which."""

    entailment: int
    contradiction: int


class EntailmentReader:
    def __init__(self, tokenizer: Tokenizer, classes: Classes) -> None:
        self._tokenizer, self._classes = tokenizer, classes

    def items(
        self, request: Request, texts: Sequence[str], questions: Sequence[Question]
    ) -> list[Item]:
        """One for each text and label."""
        if (pairs := len(texts) * schema.label_count(questions)) > MAX_PAIRS:
            raise InvalidRequest(
                f"texts and labels make {pairs:,} pairs; the limit is {MAX_PAIRS:,} a request. "
                "Send several requests."
            )
        hypotheses = [text for question in questions for text in _hypotheses(question)]
        return self._tokenizer.encode_before_each(request, "texts", texts, hypotheses)

    def logits(self, answers: Floats, question: Question) -> tuple[Floats, bool]:
        """Of one task's answers [texts, labels, classes]; and whether they share one softmax."""
        # A softmax over one label would say 1, whatever the text.
        are_rivals = question.activation == "softmax" and len(question.labels) > 1
        against = 0 if are_rivals else answers[..., self._classes.contradiction]
        return answers[..., self._classes.entailment] - against, are_rivals


def _hypotheses(question: Question) -> list[str]:
    if question.examples:
        raise InvalidRequest(f"{question.subject} has examples, which an NLI model cannot read.")
    template = question.prompt or _DEFAULT_HYPOTHESIS
    # Not str.format, which would obey the caller's text.
    before, place, after = template.partition(_PLACE)
    if not place or _PLACE in after:
        raise InvalidRequest(
            f"The prompt of {question.subject} is the hypothesis for an NLI model, so it needs one "
            f"{_PLACE} where the label goes, like {_DEFAULT_HYPOTHESIS!r}."
        )
    meanings = (question.label_descriptions.get(label) or label for label in question.labels)
    return [before + meaning + after for meaning in meanings]
