"""`classify`: each label's probability for a text, and the labels that apply."""

import numpy as np

from slipway.wire import Floats, Request, Tensors, bytes_tensor
from slipway_backend.tasks import Resources
from slipway_backend.text.task import EncoderSettings, Reading, TextTask
from slipway_backend.text.tokenizing import read_texts

THRESHOLD = 0.5


class Settings(EncoderSettings):
    labels: list[str]
    multi_label: bool


class Classify(TextTask[Settings]):
    def read(self, request: Request) -> Reading:
        items = self.tokenizer.encode(request, "texts", read_texts(request, "texts"))
        return Reading(items, self._respond)

    def _respond(self, rows: Floats) -> Tensors:
        labels = self.settings.labels
        if self.settings.multi_label:
            chosen = rows >= THRESHOLD
        else:
            chosen = np.arange(len(labels)) == rows.argmax(axis=1, keepdims=True)
        names = bytes_tensor([label.encode() for label in labels])
        return {"labels": names, "probabilities": rows, "chosen": chosen}


def load(resources: Resources) -> Classify:
    return Classify(resources, Settings(**resources.settings))
