"""What a text checkpoint's files say that it is for."""

from slipway_build.source import Source

_SETTINGS = "config_sentence_transformers.json"


def declared_kind(source: Source) -> str | None:
    """The sentence-transformers class that saved the checkpoint, if one did."""
    if not source.has("modules.json"):
        return None
    settings = source.json(_SETTINGS) if source.has(_SETTINGS) else {}
    kind = settings.get("model_type") if isinstance(settings, dict) else None
    return kind or "SentenceTransformer"


def classifier_labels(source: Source) -> int:
    """How many outputs the sequence-classification head has; 0 if there is no such head."""
    if not any(name.endswith("ForSequenceClassification") for name in source.architectures()):
        return 0
    config = source.config()
    return len(config.get("id2label") or ()) or int(config.get("num_labels", 2))


def is_gliner2(source: Source) -> bool:
    return source.config().get("model_type") == "extractor"


def is_nli(source: Source) -> bool:
    """By the label that the zero-shot pipeline looks for."""
    labels = source.config().get("label2id") or ()
    return classifier_labels(source) > 1 and any(n.lower().startswith("entail") for n in labels)
