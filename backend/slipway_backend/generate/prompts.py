"""A prompt's tokens: of plain text, or of messages in the checkpoint's chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from slipway.errors import InvalidRequest
from slipway.sampling import Message

# It marks, in a message, text that spells a special token. No valid text holds a lone surrogate.
_MARK = "\ud800"


class Prompts:
    def __init__(self, file: Path, template: str | None, names: Mapping[str, str]) -> None:
        """`names` are the template's variables, such as `bos_token`."""
        self.tokenizer = Tokenizer.from_file(str(file))
        self._literal = Tokenizer.from_file(str(file))
        self._literal.encode_special_tokens = True
        added = self.tokenizer.get_added_tokens_decoder().values()
        spellings = sorted(
            (token.content for token in added if token.special), key=len, reverse=True
        )
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._template = compile_template(template, names) if template else None

    def of_text(self, text: str) -> list[int]:
        return list(self.tokenizer.encode_batch_fast([text])[0].ids)

    def of_messages(self, messages: Sequence[Message]) -> list[int]:
        """A special token that a message spells stays text, so no message can pose as another."""
        if self._template is None:
            raise InvalidRequest("This model has no chat template. Pass the prompt as a string.")
        marked = [{**m, "content": self._special.sub(_broken, m["content"])} for m in messages]
        try:
            text = self._template.render(messages=marked, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise InvalidRequest(
                f"The chat template refuses these messages: {error!s:.200}"
            ) from None
        if _MARK not in text:
            return _ids(self.tokenizer, text)
        return [
            token
            for place, part in enumerate(self._special.split(text))
            for token in _ids(
                self.tokenizer if place % 2 else self._literal, part.replace(_MARK, "")
            )
        ]


def _broken(spelling: re.Match[str]) -> str:
    return _MARK.join(spelling[0])


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def compile_template(template: str, names: Mapping[str, str]) -> jinja2.Template:
    """In a sandbox, with the settings and helpers that `transformers` gives templates."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, **options: Any) -> str:
        return json.dumps(value, **{"ensure_ascii": False, **options})

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    helpers = {
        "raise_exception": refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    # These tags only mark what is trained on.
    template = re.sub(r"(\{%-?\s*)(end)?generation\b", r"\1\2with", template)
    return sandbox.from_string(template, {**names, **helpers, "tools": None, "documents": None})
