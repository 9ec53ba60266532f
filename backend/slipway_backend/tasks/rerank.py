"""`rerank`: one score for each document against a query."""

from slipway.wire import Floats, Request, Tensors
from slipway_backend.tasks import Resources
from slipway_backend.text.task import EncoderSettings, Reading, TextTask
from slipway_backend.text.tokenizing import decode_text, read_texts


class Settings(EncoderSettings):
    # The checkpoint's default prompt, which goes before the query.
    query_prefix: str


class Rerank(TextTask[Settings]):
    def read(self, request: Request) -> Reading:
        (raw_query,) = request.inputs["query"]
        query = self.settings.query_prefix + decode_text("query", raw_query)
        documents = read_texts(request, "documents", bytes_beside_each=len(raw_query))
        pairs = [(query, document) for document in documents]
        items = self.tokenizer.encode(request, "documents", pairs, " with the query")
        return Reading(items, self._respond)

    def _respond(self, rows: Floats) -> Tensors:
        return {"scores": rows[:, 0]}


def load(resources: Resources) -> Rerank:
    return Rerank(resources, Settings(**resources.settings))
