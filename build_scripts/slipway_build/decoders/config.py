"""A source's config as a delegate reads it. What nothing reads is then found, and refused."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from slipway.errors import SlipwayError
from slipway_build.decoders.adapter import Adapter

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_REQUIRED: Any = object()
# Configs also carry their tools' notes. A key counts as a feature if it has one of these words,
_FEATURE = re.compile(
    r"(^|_)(attn|attention|rope|rotary|alibi|window|norm|layernorm|experts?|moe|router|routed|topk|"
    r"scoring|bias|heads?|multiplier|scale|scaling|scalar|softcapping|clip|qkv?|kv|mlp|residual|"
    r"quantization|act|activation|layer|layers|position|embeddings?|logits?|mscale|factor)($|_)"
)
# and none of these, which concern training or how a library is to run it.
_NO_FEATURE = re.compile(r"drop|loss|^output_|implementation|^_")


class Config:
    def __init__(self, source: Mapping[str, Any], adapter: Adapter, place: str = "") -> None:
        """`source` is never changed. `place` is the key that holds it, if it is nested."""
        self.adapter, self._source, self._place = adapter, source, place
        self._read = {*adapter.ignored, *adapter.fixed}
        self._nested: list[Config] = []

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """The adapter's default, if it has one, goes before the delegate's."""
        names = [name for name in (self.adapter.keys.get(key), key) if name]
        names = [name for name in names if name not in self.adapter.ignored]
        self._read.update(names)
        name = next((name for name in names if name in self._source), None)
        defaults = {} if self._place else self.adapter.defaults
        value = self._source[name] if name else defaults.get(key, default)
        if value is _REQUIRED:
            raise SlipwayError(f"config.json has no {self._place}{key}.")
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].replace("Input should", "it must")
            raise SlipwayError(
                f"{self._place}{name or key} in config.json is {value!r:.80}; {reason}."
            ) from None

    def nested(self, *keys: str) -> "Config":
        """The first of them that is set."""
        sections = {key: self.get(key, dict[str, Any] | None, None) for key in keys}
        key = next((key for key in keys if sections[key]), keys[0])
        self._nested.append(Config(sections[key] or {}, self.adapter, f"{key}."))
        return self._nested[-1]

    def refuse_unread(self) -> None:
        fixed = self.adapter.fixed
        for key, value in self._source.items():
            is_feature = self._place or (_FEATURE.search(key) and not _NO_FEATURE.search(key))
            is_unread = is_feature and value and key not in self._read
            if is_unread or value != fixed.get(key, value):
                raise SlipwayError(
                    f"config.json sets {self._place}{key} to {value!r:.80}, which the "
                    f"{self.adapter.model_type} adapter does not implement."
                )
        for section in self._nested:
            section.refuse_unread()
