"""GLiNER2's input: the tasks, then the text, in one sequence with a marker before each label.

( [P] team ( [L] billing [L] support ) ) [SEP_STRUCT] ( [P] ... ) ) [SEP_TEXT] the text .
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from slipway import schema
from slipway.errors import InvalidRequest
from slipway.schema import Question
from slipway.wire import Floats, Request
from slipway_backend.decide.words import WordSplitter
from slipway_backend.manifest import Record
from slipway_backend.text.tokenizing import Item, Tokenizer, first_index, too_long

# A marker's id, or a piece of text that is tokenised by itself.
Part = int | str
# Words and labels recur, and on a GPU they take longer to tokenise than to compute.
_KEPT_PIECES, _LONGEST_KEPT = 1 << 14, 32


class Markers(Record):
    """Their token ids."""

    task: int
    label: int
    description: int
    example: int
    output: int
    between_tasks: int
    before_text: int


class PromptReader:
    def __init__(self, tokenizer: Tokenizer, markers: Markers, max_labels: int | None) -> None:
        self._tokenizer, self._markers, self._max_labels = tokenizer, markers, max_labels
        self._words = WordSplitter()
        self._kept_ids = lru_cache(_KEPT_PIECES)(tokenizer.plain_ids)

    def items(
        self, request: Request, texts: Sequence[str], questions: Sequence[Question]
    ) -> list[Item]:
        """One a text."""
        count, limit = schema.label_count(questions), self._tokenizer.max_tokens
        if self._max_labels and count > self._max_labels:
            raise InvalidRequest(
                f"tasks have {count} labels in all; this model's windows hold {self._max_labels}."
            )
        prefix, markers = self._prefix(questions)
        if len(prefix) >= limit:
            raise InvalidRequest(
                f"tasks take {len(prefix):,} tokens; the limit is {limit:,} with the text, and "
                "truncation cuts only the text. Use fewer or shorter labels, descriptions and "
                "examples."
            )
        items = []
        for index, text in enumerate(texts, first_index(request)):
            sentence = text if text.endswith((".", "!", "?")) else f"{text}."
            ids = prefix + [own for word in self._words(sentence) for own in self._ids(word)]
            if len(ids) > limit and not request.options.get("truncate"):
                beside = f" with the {len(prefix):,} of the tasks"
                raise too_long(f"texts[{index}]", len(ids), beside, limit)
            del ids[limit:]
            items.append(Item(ids, [0] * len(ids), markers=markers))
        return items

    def logits(self, answers: Floats, question: Question) -> tuple[Floats, bool]:
        """Of one task's answers [texts, labels]; and whether they share one softmax."""
        return answers, question.activation == "softmax"

    def _ids(self, piece: str) -> list[int]:
        return (self._kept_ids if len(piece) <= _LONGEST_KEPT else self._tokenizer.plain_ids)(piece)

    def _prefix(self, questions: Sequence[Question]) -> tuple[list[int], tuple[int, ...]]:
        """Markers are placed by id and never parsed, so no text can add or move one."""
        ids: list[int] = []
        places = []
        for question in questions:
            for part in self._parts(question):
                if part == self._markers.label:
                    places.append(len(ids))
                ids += self._ids(part) if isinstance(part, str) else [part]
            ids.append(self._markers.between_tasks)
        ids[-1] = self._markers.before_text
        return ids, tuple(places)

    def _parts(self, question: Question) -> Iterator[Part]:
        markers = self._markers
        yield from ("(", markers.task)
        notes = [(markers.description, f"{k}: {v}") for k, v in question.label_descriptions.items()]
        for text, label in question.examples:
            notes += [(markers.example, text), (markers.output, label)]
        # In training the header was one string, with a space on each side of these markers.
        text = question.heading
        for marker, note in notes:
            yield from (f"{text} ", marker)
            text = f" {note}"
        yield from (text, "(")
        for label in question.labels:
            yield from (markers.label, label)
        yield from (")", ")")
