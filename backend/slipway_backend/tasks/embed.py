"""`embed`: one vector a text."""

from slipway.errors import InvalidRequest
from slipway.wire import Floats, Request, Tensors
from slipway_backend.manifest import Record
from slipway_backend.tasks import Resources
from slipway_backend.text.task import EncoderSettings, TextTask
from slipway_backend.text.tokenizing import Item, read_texts


class Prompt(Record):
    text: str
    # How many tokens at the start of the sequence pooling leaves out.
    unpooled_tokens: int = 0


class Settings(EncoderSettings):
    prompts: dict[str, Prompt]
    default_prompt: str | None


class Embed(TextTask[Settings]):
    def items(self, request: Request) -> list[Item]:
        prompt = self._prompt(request.options.get("prompt", self.settings.default_prompt))
        texts = [prompt.text + text for text in read_texts(request, "texts")]
        beside = " with the prompt" if prompt.text else ""
        return self.tokenizer.encode(request, "texts", texts, beside, prompt.unpooled_tokens)

    def outputs(self, rows: Floats) -> Tensors:
        return {"embeddings": rows}

    def _prompt(self, name: object) -> Prompt:
        if name is None or name == "":
            return Prompt(text="")
        if name not in self.settings.prompts:
            known = ", ".join(self.settings.prompts) or "none. Write any prefix into the texts"
            raise InvalidRequest(f"Unknown prompt {name!r:.60}; this model has {known}.")
        return self.settings.prompts[str(name)]


def load(resources: Resources) -> Embed:
    return Embed(resources, Settings(**resources.settings))
