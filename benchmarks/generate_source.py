"""A random checkpoint of Llama 3.2 1B's shape."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, Tokenizer

import corpus

CONFIG = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}


def write(folder: Path) -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(**CONFIG), dtype=torch.bfloat16
    )
    with torch.no_grad():
        # Or greedy text would repeat one token, and Slipway's guesses would all be right.
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight *= 0.1
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)


def _tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Trained on the corpus, with made-up words for the rest of the vocabulary."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(corpus.paragraphs(), show_progress=False, special_tokens=["<pad>"])
    known = trained.get_vocab()
    words = known | {f"Ġw{n}": n for n in range(len(known), CONFIG["vocab_size"])}
    merges = json.loads(trained.to_str())["model"]["merges"]
    whole = Tokenizer.from_str(ByteLevelBPETokenizer(words, [*map(tuple, merges)]).to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=whole, pad_token="<pad>")
