"""Tiny language models, saved by `transformers`, in which every architectural difference shows."""

import json
from functools import partial

import tokenizers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.fx.experimental.proxy_tensor import make_fx

from slipway_backend import engines
from slipway_backend.cores import Threads
from slipway_backend.networks.weights_file import Weights
from slipway_build.decoders import delegates, storage, weights

VOCABULARY, WINDOW, SWITCH = 97, 12, 40
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4 * SWITCH,
    "pad_token_id": None,
    "eos_token_id": 2,
}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_DEEPSEEK = {
    **_EXPERTS,
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 0.01,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": SWITCH}
_LLAMA3 = {**_YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def _longrope(pairs):
    return {
        "original_max_position_embeddings": SWITCH,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1 + k / 10 for k in range(pairs)],
            "long_factor": [1.5 + k for k in range(pairs)],
        },
    }


# The model type, then its config.
KINDS = {
    "llama": ("llama", {"tie_word_embeddings": True, "rope_theta": 500.0}),
    "llama, biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama 3": ("llama", {"rope_parameters": _LLAMA3}),
    "llama, linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "qwen2, yarn": ("qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": (
        "qwen3_moe",
        {**_EXPERTS, "num_experts": 6, "norm_topk_prob": True, "mlp_only_layers": [1]},
    ),
    "qwen3_moe, sparse step": (
        "qwen3_moe",
        {
            **_EXPERTS,
            "num_experts": 4,
            "decoder_sparse_step": 2,
            "use_sliding_window": True,
            "sliding_window": WINDOW,
        },
    ),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 32,
            "sliding_window": WINDOW,
            "query_pre_attn_scalar": 20,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "phi3": ("phi3", {"sliding_window": WINDOW, "partial_rotary_factor": 0.75, **_longrope(6)}),
    "olmoe": ("olmoe", {"num_experts": 6, "num_experts_per_tok": 2, "clip_qkv": 1.0}),
    "deepseek_v2_lite": (
        "deepseek_v2",
        {
            **_DEEPSEEK,
            "q_lora_rank": None,
            "rope_parameters": {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
        },
    ),
    "deepseek_v2": (
        "deepseek_v2",
        {
            **_DEEPSEEK,
            "q_lora_rank": 24,
            "topk_method": "group_limited_greedy",
            "n_group": 4,
            "topk_group": 2,
            "num_experts_per_tok": 3,
            "routed_scaling_factor": 2.5,
        },
    ),
}


def save(folder, kind, **changes):
    """Returns the model, with eager attention, which alone caps scores."""
    model_type, settings = KINDS[kind]
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(_SIZES | settings | changes))
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    generator = torch.Generator().manual_seed(0)
    for name, own in model.named_parameters():
        spread = 0.4 if own.ndim == 1 else 1.5 * own.shape[-1] ** -0.5
        centre = float(own.detach().mean()) if "norm" in name else 0
        own.detach().normal_(centre, spread, generator=generator)
    model.save_pretrained(folder)
    return model


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


TEMPLATE = (
    "{% if messages[-1].role == 'system' %}{{ raise_exception('It cannot end so.') }}{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tokenizer():
    """One token a byte, so that every other script is split across tokens."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    names = ["<|start|>", "<|pad|>", "<|end|>", *pieces]
    bytewise = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    bytewise.add_special_tokens(names[:3])
    return bytewise


def chat_model(folder, kind="llama", **settings):
    """A whole checkpoint."""
    bytewise = tokenizer()
    save(folder, kind, vocab_size=bytewise.get_vocab_size(), **settings)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token="<|end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def continuation(model, ids, count):
    """Greedy, and with no cache."""
    written = []
    for _ in range(count):
        written.append(int(logits(model, [*ids, *written])[-1].argmax()))
    return written


def runner(folder, engine, precision, threads=None, blocks=8, gpu=None):
    blueprint = delegates.read(config_of(folder))
    file = folder / f"{engine}.{precision}.safetensors"
    storage.write(file, weights.convert([folder / "model.safetensors"], blueprint), precision)
    threads = threads or Threads.fit(streams=1)
    compiler = engines.get(engine).Compiler(Weights(file), precision, threads, gpu)
    loaded = compiler.decoder(blueprint.architecture)
    loaded.compiler = compiler
    loaded.reserve(blocks)
    return loaded


def traced_recorder(recorded):
    """A trace stands in for a CUDA graph: it too fixes all that Python decided."""

    def record(function, inputs):
        recorded.append(make_fx(lambda *given: function(*given))(*inputs))
        return partial(recorded[-1], *inputs)

    return lambda device: record
