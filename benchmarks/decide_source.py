"""A random GLiNER2 checkpoint of GLiNER2.5-Decide's size, and the requests that are timed on it."""

import random
from pathlib import Path

import gliner2
import torch
import transformers
from gliner2.processor import SchemaTransformer

import corpus

# Only its configuration and vocabulary are used, which are DeBERTa-v3-large's.
_DEBERTA = "cross-encoder/nli-deberta-v3-large"
_MAX_TOKENS = 512
_POOL = 64
# Between a task's labels. Rounding errors grow with it: much more, and bf16 fails the gate.
_LOGIT_SPREAD = 0.5

# None of these is among the build's bundled tasks.
ROUTING = {"queue": ["billing", "outage", "account", "other"], "priority": ["high", "low"]}
SCHEMAS = [
    ROUTING,
    {"intent": ["define", "warn", "give an example"]},
    {
        "about": {
            "labels": ["syntax", "types", "errors", "classes", "imports", "loops", "text", "maths"],
            "multi_label": True,
        }
    },
    {
        "level": {
            "beginner": "anyone can follow it",
            "expert": "it needs knowledge of the interpreter's internals",
        },
        "has code": ["yes", "no"],
    },
]


def write(folder: Path) -> None:
    torch.manual_seed(0)
    model = gliner2.AutoExtractor.from_config(
        gliner2.ExtractorConfig(model_name="random"),
        encoder_config=transformers.AutoConfig.from_pretrained(_DEBERTA),
        tokenizer=transformers.AutoTokenizer.from_pretrained(_DEBERTA),
    ).eval()
    _keep_tokens_apart(model.encoder.encoder.layer)
    logits = []
    model.classifier.register_forward_hook(lambda _, __, output: logits.append(output))
    model.batch_classify_text(corpus.draw(4, 0), SCHEMAS[2], batch_size=1, max_len=60)
    with torch.no_grad():
        last = model.classifier[-1]
        spread = torch.stack([task.std() for task in logits]).mean() / _LOGIT_SPREAD
        last.bias.sub_(torch.cat(logits).mean()).div_(spread)
        last.weight.div_(spread)
    model.save_pretrained(folder)


@torch.no_grad()
def _keep_tokens_apart(layers) -> None:
    """As initialised, 24 layers give all labels nearly one state, and answers are rounding noise.

    So the first layer attends sharply, and each later one changes the states only a little.
    """
    first, small = layers[0].attention, (2 * len(layers)) ** -0.5
    for layer in layers:
        layer.output.dense.weight *= small
        layer.attention.output.dense.weight *= 8 if layer.attention is first else small
    first.self.query_proj.weight *= 2.5
    first.self.key_proj.weight *= 2.5


class Requests:
    """Each is a text and its tasks. Draws come from small pools, since the reference is slow."""

    def __init__(self, folder: Path) -> None:
        self._prompts = SchemaTransformer(str(folder))

    def tokens(self, text: str, tasks: dict) -> int:
        return len(self._prompts.transform_record(text, schema_of(tasks)).input_ids)

    def mixed(self) -> list:
        rng = random.Random(0)
        requests = ([text, rng.choice(SCHEMAS)] for text in corpus.draw(2 * _POOL, 1))
        return [request for request in requests if self.tokens(*request) <= _MAX_TOKENS][:_POOL]

    def of_length(self, tokens: int, count: int) -> list:
        return [[self._text(tokens, seed), ROUTING] for seed in range(count)]

    def _text(self, tokens: int, seed: int) -> str:
        words = " ".join(corpus.draw(30, seed)).split()[:tokens]
        while self.tokens(" ".join([*words, "a"]), ROUTING) > tokens:
            words.pop()
        return " ".join(words) + " a" * (tokens - self.tokens(" ".join([*words, "."]), ROUTING))


def schema_of(tasks: dict) -> gliner2.Schema:
    schema = gliner2.Schema()
    for name, task in tasks.items():
        schema.classification(name, **(task if "labels" in task else {"labels": task}))
    return schema
