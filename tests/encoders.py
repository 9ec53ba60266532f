"""A tiny checkpoint of every encoder family and head, by its task and its graph."""

import transformers
from sentence_transformers.sentence_transformer import modules

import checkpoints
from checkpoints import PROMPTS, WIDTH, classifier, embedder, extractor, nli, ranker, transformer

EVERY_POOLING = modules.Pooling.POOLING_MODES
# Short texts then reach the shared buckets, and past the last.
FEW_BUCKETS = checkpoints.DEBERTA_V3 | {"position_buckets": 16, "max_relative_positions": 32}
CASES = {
    "embed tuned bert": lambda at: embedder(at, pooling=EVERY_POOLING, prompts=PROMPTS),
    "embed tuned roberta": lambda at: embedder(
        at,
        "roberta",
        EVERY_POOLING,
        include_prompt=False,
        prompts=PROMPTS,
        default_prompt_name="query",
    ),
    "embed tuned xlm-roberta": lambda at: embedder(
        at,
        "xlm-roberta",
        "cls",
        [modules.LayerNorm(WIDTH), modules.Dense(WIDTH, 20)],
        truncate_dim=8,
    ),
    "embed tuned distilbert": lambda at: transformer(
        at, "distilbert", transformers.AutoModelForMaskedLM
    ),
    "embed tuned mpnet": lambda at: embedder(at, "mpnet"),
    "embed stock modernbert": lambda at: embedder(at, "modernbert", "cls"),
    "classify tuned bert": classifier,
    "classify tuned camembert": lambda at: classifier(at, "camembert"),
    "classify stock deberta-v2": lambda at: classifier(
        at,
        "deberta-v2",
        relative_attention=True,
        position_buckets=16,
        pooler_hidden_size=WIDTH,
        pos_att_type=["p2c", "c2p"],
    ),
    "classify tuned deberta-v2": lambda at: classifier(at, "deberta-v2", **FEW_BUCKETS),
    "embed tuned deberta-v2": lambda at: transformer(
        at, "deberta-v2", **FEW_BUCKETS | {"position_biased_input": True, "type_vocab_size": 2}
    ),
    "decide tuned deberta-v2": lambda at: extractor(
        at, "boundary", boundary_head={"classification_temperature": 4}
    ),
    "decide tuned bert": lambda at: extractor(at, model_type="bert"),
    "decide tuned mpnet": lambda at: extractor(at, model_type="mpnet"),
    "decide stock modernbert": lambda at: extractor(at, model_type="modernbert"),
    "decide tuned roberta": lambda at: nli(at, "roberta", ["ENTAILMENT", "not_entailment"]),
    "decide stock bart": lambda at: nli(
        at,
        "bart",
        decoder_layers=2,
        decoder_attention_heads=4,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
    ),
    "rerank tuned xlm-roberta": lambda at: ranker(at, "xlm-roberta"),
    "rerank stock electra": lambda at: ranker(at, "electra"),
}
