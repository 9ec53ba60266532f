"""`rerank`: one score for each document against a query."""

from slipway.wire import Floats, Request, Tensors
from slipway_backend.tasks import Resources
from slipway_backend.text.task import EncoderSettings, TextTask
from slipway_backend.text.tokenizing import Item, decode_text, read_texts


class Settings(EncoderSettings):
    # The checkpoint's default prompt, which goes before the query.
    query_prefix: str


class Rerank(TextTask[Settings]):
    def items(self, request: Request) -> list[Item]:
        (raw_query,) = request.inputs["query"]
        query = self.settings.query_prefix + decode_text("query", raw_query)
        documents = read_texts(request, "documents", bytes_beside_each=len(raw_query))
        pairs = [(query, document) for document in documents]
        return self.tokenizer.encode(request, "documents", pairs, " with the query")

    def outputs(self, rows: Floats) -> Tensors:
        return {"scores": rows[:, 0]}


def load(resources: Resources) -> Rerank:
    return Rerank(resources, Settings(**resources.settings))
