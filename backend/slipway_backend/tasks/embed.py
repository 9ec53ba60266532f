"""`embed`: one vector a text."""

from slipway.errors import InvalidRequest
from slipway.quoting import shown
from slipway.wire import Floats, Request, Tensors
from slipway_backend.manifest import Record
from slipway_backend.tasks import Resources
from slipway_backend.text.task import EncoderSettings, Reading, TextTask
from slipway_backend.text.tokenizing import read_texts


class Prompt(Record):
    text: str
    # How many tokens at the start of the sequence pooling leaves out.
    unpooled_tokens: int = 0


class Settings(EncoderSettings):
    prompts: dict[str, Prompt]
    default_prompt: str | None


class Embed(TextTask[Settings]):
    def read(self, request: Request) -> Reading:
        prompt = self._prompt(request.options.get("prompt", self.settings.default_prompt))
        texts = [prompt.text + text for text in read_texts(request, "texts")]
        beside = " with the prompt" if prompt.text else ""
        items = self.tokenizer.encode(request, "texts", texts, beside, prompt.unpooled_tokens)
        return Reading(items, self._respond)

    def _respond(self, rows: Floats) -> Tensors:
        return {"embeddings": rows}

    def _prompt(self, name: object) -> Prompt:
        if name is None or name == "":
            return Prompt(text="")
        if name not in self.settings.prompts:
            known = ", ".join(self.settings.prompts) or "none. Write any prefix into the texts"
            raise InvalidRequest(f"Unknown prompt {shown(name)}; this model has {known}.")
        return self.settings.prompts[str(name)]


def load(resources: Resources) -> Embed:
    return Embed(resources, Settings(**resources.settings))
