"""Tiny random checkpoints, saved by the makers' libraries."""

import json
import string

import gliner2
import numpy as np
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import pre_tokenizers

MAX_TOKENS = 96
WIDTH = 32
PROMPTS = {"query": "query: ", "document": "passage: "}
PUBLISHED_DEBERTA = "cross-encoder/nli-deberta-v3-xsmall"
DEBERTA_V3 = {
    "relative_attention": True,
    "share_att_key": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
    "type_vocab_size": 0,
    "pooler_hidden_size": WIDTH,
}

transformers.logging.disable_progress_bar()


def tokenizer(model_type):
    if model_type in ("roberta", "xlm-roberta", "camembert", "mpnet", "modernbert", "bart"):
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        vocabulary = {token: index for index, token in enumerate([*tokens, "<mask>"])}
        return transformers.RobertaTokenizer(vocabulary, [], model_max_length=MAX_TOKENS)
    characters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "word", *characters]
    tokens += [f"##{character}" for character in characters]
    kind = "DistilBertTokenizer" if model_type == "distilbert" else "BertTokenizer"
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return getattr(transformers, kind)(vocabulary, model_max_length=MAX_TOKENS)


def transformer(folder, model_type="bert", auto=transformers.AutoModel, seed=0, **settings):
    words = tokenizer(model_type)
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(words),
        pad_token_id=words.pad_token_id,
        hidden_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=MAX_TOKENS + 2,
        **{"hidden_dim" if model_type == "distilbert" else "intermediate_size": 2 * WIDTH},
        **settings,
    )
    torch.manual_seed(seed)
    model = auto.from_config(config)
    stirred(model).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def stirred(model):
    """Default weights give nearly the same answer for every text, which any graph would match."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.12 * torch.randn_like(parameter))
    return model


def embedder(
    folder, model_type="bert", pooling="mean", later=(), include_prompt=True, seed=0, **settings
):
    encoder = modules.Transformer(str(transformer(folder, model_type, seed=seed)))
    pool = modules.Pooling(WIDTH, pooling, include_prompt)
    SentenceTransformer(modules=[encoder, pool, *later], **settings).save(
        str(folder), create_model_card=False
    )
    return folder


def classifier(folder, model_type="bert", labels=("no", "maybe", "sí"), **settings):
    auto = transformers.AutoModelForSequenceClassification
    return transformer(folder, model_type, auto, id2label=dict(enumerate(labels)), **settings)


def ranker(folder, model_type="bert"):
    return classifier(folder, model_type, labels=["relevance"])


def nli(folder, model_type="bert", labels=("contradiction", "neutral", "entailment"), **settings):
    label2id = {label: index for index, label in enumerate(labels)}
    return classifier(folder, model_type, labels, label2id=label2id, **settings)


def unigram():
    pieces = [*string.ascii_letters, *string.digits, *string.punctuation, *"éñßσςи船台▁"]
    pieces += ["▁word", "▁(", "▁)", "ing", "▁the", "er", "▁a"]
    specials = [(token, 0.0) for token in ("[PAD]", "[CLS]", "[SEP]", "[UNK]")]
    return transformers.DebertaV2Tokenizer([*specials, *((piece, -5.0) for piece in pieces)])


def extractor(folder, architecture="span", model_type="deberta-v2", **settings):
    """A GLiNER2 checkpoint whose limit is 512 tokens."""
    words = unigram()
    encoder = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(words),
        pad_token_id=int(model_type == "mpnet"),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=512,
        **(DEBERTA_V3 if model_type == "deberta-v2" else {}),
    )
    torch.manual_seed(0)
    config = gliner2.ExtractorConfig(model_name="tiny", architecture=architecture, **settings)
    model = stirred(
        gliner2.AutoExtractor.from_config(config, encoder_config=encoder, tokenizer=words)
    )
    with torch.no_grad():
        # Labels share their marker's vector, so only attention can set them apart.
        for name, parameter in model.named_parameters():
            if "attention.self" in name or name.startswith("classifier"):
                parameter.mul_(2.5)
    model.save_pretrained(folder)
    return folder


def image_classifier(folder):
    """Writes `vit`, and samples for it in `private-photos`."""
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=64,
        image_size=32,
        patch_size=8,
        num_labels=40,
        initializer_range=0.1,
    )
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(folder / "vit")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (folder / "vit" / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "private-photos").mkdir()
    for seed in range(24):
        pixels = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((80, 60)).save(folder / "private-photos" / f"{seed}.png")
    return model
