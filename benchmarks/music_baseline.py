"""HeartMuLa in eager PyTorch, doing the work that heartlib does on torchtune 0.4 and no other."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.nn import functional as F

from music_source import FLAVOURS

# The pipeline sizes the backbone's cache for the longest song, whatever was asked for.
_POSITIONS = 8192
# In frames. A frame is two latents.
_WINDOW, _HOP, _OVERLAP = 372, 320, 52
_FRAME_SAMPLES = 3840


class _Weights(dict):
    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        index, files = folder / "model.safetensors.index.json", {"model.safetensors"}
        if index.exists():
            files = set(json.loads(index.read_text())["weight_map"].values())
        for file in files:
            loaded = load_file(folder / file, str(torch.get_default_device()))
            self.update({name: value.to(dtype) for name, value in loaded.items()})

    def linear(self, name, x):
        return F.linear(x, self[f"{name}.weight"], self.get(f"{name}.bias"))


def _rms(x, epsilon):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()).to(x.dtype)


def _turns(positions, speeds):
    """[cosine and sine, positions, pairs]"""
    angles = torch.outer(torch.arange(positions).float(), speeds)
    return torch.stack([angles.cos(), angles.sin()])


def _rotate(x, cos, sin):
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).to(x.dtype)


class _Llama:
    def __init__(self, weights: _Weights, part: str, positions: int) -> None:
        config, self.weights, self.part, self.caches = weights.config, weights, part, []
        sizes = FLAVOURS.get(config[f"{part}_flavor"]) or config["flavor_dimensions"][part]
        self.layers, self.heads, self.kv_heads = sizes["layers"], sizes["heads"], sizes["kv_heads"]
        self.head_width = sizes["width"] // self.heads
        speeds = 1 / 500_000 ** (torch.arange(0, self.head_width, 2) / self.head_width)
        # Llama 3 scaling: pairs that turn under once in 8192 positions are slowed 32 times.
        kept = ((8192 * speeds / math.tau - 1) / 3).clamp(0, 1)
        self.turns = _turns(positions, (1 - kept) * speeds / 32 + kept * speeds)
        self.causal = torch.ones(positions, positions, dtype=torch.bool).tril()

    def reset(self, rows: int, dtype: torch.dtype) -> None:
        # torchtune 0.4 caches keys and values once per query head.
        shape = (self.layers, 2, rows, self.heads, len(self.causal), self.head_width)
        if not len(self.caches) or self.caches.shape != shape:
            self.caches = self.turns.new_empty(shape, dtype=dtype)
        self.caches.zero_()

    def __call__(self, x, positions):
        """[rows, length, width] at [rows, length] positions, to the last state in float32."""
        weights, linear, group = self.weights, self.weights.linear, self.heads // self.kv_heads
        # Attention spans the whole cache, and only this mask hides the empty part.
        mask = self.causal[positions][:, None]
        for index, cache in enumerate(self.caches):
            block = f"{self.part}.layers.{index}"
            h = _rms(x, 1e-5) * weights[f"{block}.sa_norm.scale"]
            q, k, v = (
                linear(f"{block}.attn.{name}_proj", h).unflatten(2, (-1, self.head_width))
                for name in "qkv"
            )
            q, k = (_rotate(each, *self.turns[:, positions, None]) for each in (q, k))
            for stored, new in zip(cache, (k, v), strict=True):
                stored[:, :, positions[0]] = new.repeat_interleave(group, 2).transpose(1, 2)
            h = F.scaled_dot_product_attention(q.transpose(1, 2), *cache, mask)
            x = x + linear(f"{block}.attn.output_proj", h.transpose(1, 2).flatten(2))
            h = _rms(x, 1e-5) * weights[f"{block}.mlp_norm.scale"]
            h = F.silu(linear(f"{block}.mlp.w1", h)) * linear(f"{block}.mlp.w3", h)
            x = x + linear(f"{block}.mlp.w2", h)
        return (_rms(x, 1e-5) * weights[f"{self.part}.norm.scale"]).float()[:, -1]


def _guided(logits, guidance):
    return logits[1] + (logits[0] - logits[1]) * guidance if guidance > 1 else logits[0]


def _sample(logits, top_k, temperature, guidance):
    """[rows, codes] to one code, shared by the rows: [rows, 1]."""
    scores = _guided(logits, guidance) / temperature
    scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -math.inf)
    chances = scores.log_softmax(0).softmax(0)
    return (chances / torch.empty_like(chances).exponential_()).argmax().repeat(len(logits), 1)


class Generator:
    def __init__(self, folder: Path, dtype: torch.dtype = torch.bfloat16) -> None:
        self._weights, self._dtype = _Weights(folder / "HeartMuLa-oss-3B", dtype), dtype
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._special = json.loads((folder / "gen_config.json").read_text())
        books = self._weights.config["audio_num_codebooks"]
        self._offsets = torch.arange(books) * self._weights.config["audio_vocab_size"]
        self._backbone = _Llama(self._weights, "backbone", _POSITIONS)
        self._depth = _Llama(self._weights, "decoder", books)

    @torch.no_grad()
    def frames(
        self,
        lyrics: str,
        tags: str,
        count: int,
        top_k=50,
        temperature=1.0,
        guidance=1.5,
        sample=_sample,
    ) -> Iterator[torch.Tensor]:
        """Up to `count` frames of 8 codes. The first also costs the prompt and a cleared cache."""
        head = self._encode(
            f"<tag>{tags.lower().removeprefix('<tag>').removesuffix('</tag>')}</tag>"
        )
        rows = 1 if guidance == 1 else 2
        text = self._offsets.new_tensor([*head, 0, *self._encode(lyrics.lower())]).repeat(rows, 1)
        codes = text.new_zeros(*text.shape, len(self._offsets))
        positions, slot = torch.arange(text.shape[1], device=text.device).repeat(rows, 1), len(head)
        self._backbone.reset(rows, self._dtype)
        for index in range(count):
            with torch.autocast(
                text.device.type, self._dtype, enabled=self._dtype != torch.float32
            ):
                state = self._backbone(self._embed(text, codes, slot, guidance > 1), positions)
                codes = self._frame(state, sample, top_k, temperature, guidance)[:, None]
            if index and (codes >= self._special["audio_eos_id"]).any():
                return
            yield codes[0, 0]
            text = text.new_full((rows, 1), self._special["empty_id"])
            positions, slot = positions[:, -1:] + 1, None

    def logits(self, lyrics: str, tags: str, codes: torch.Tensor) -> torch.Tensor:
        """The guided logits before each of `codes`, which are [frames, books]."""
        found, given = [], iter(codes.flatten())

        def forced(logits, top_k, temperature, guidance):
            found.append(_guided(logits.float(), guidance))
            return next(given).repeat(len(logits), 1)

        list(self.frames(lyrics, tags, len(codes), sample=forced))
        return torch.stack(found).unflatten(0, codes.shape)

    def _encode(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text).ids
        first, last = [self._special["text_bos_id"]], [self._special["text_eos_id"]]
        return first * (ids[:1] != first) + ids + last * (ids[-1:] != last)

    def _embed(self, text, codes, slot, guided):
        """Every position looks up eight codes and a token, then masks the kind that it lacks."""
        weights, prompt = self._weights, slot is not None
        words = F.embedding(text, weights["text_embeddings.weight"])
        if prompt:
            reference = words.new_zeros(len(text), weights.config["muq_dim"])
            words[:, slot] = weights.linear("muq_linear", reference)
        if guided:
            words[1] = weights["unconditional_text_embedding.weight"]
        sounds = F.embedding(codes + self._offsets, weights["audio_embeddings.weight"])
        used = words.new_tensor([not prompt] * len(self._offsets) + [prompt])
        return (torch.cat([sounds, words[:, :, None]], 2) * used[:, None]).sum(2)

    def _frame(self, state, sample, *sampling):
        weights, table = self._weights, self._weights["audio_embeddings.weight"]
        codes = [sample(weights.linear("codebook0_head", state), *sampling)]
        self._depth.reset(len(state), self._dtype)
        x = torch.cat([state[:, None], F.embedding(codes[0], table)], 1).to(self._dtype)
        positions = torch.arange(2, device=x.device).repeat(len(state), 1)
        for head, offset in zip(weights["audio_head"], self._offsets[1:], strict=True):
            state = self._depth(weights.linear("projection", x), positions)
            codes.append(sample(state @ head, *sampling))
            x, positions = F.embedding(codes[-1] + offset, table), positions[:, -1:] + 1
        return torch.cat(codes, 1)


class Codec:
    def __init__(self, folder: Path) -> None:
        self._weights, self._turns = _Weights(folder / "HeartCodec-oss", torch.float32), {}

    @torch.inference_mode()
    def decode(
        self, codes: np.ndarray, steps: int = 10, guidance: float = 1.25, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """[8, frames] to audio [2, samples] and latents [windows, 744, 256]."""
        frames = codes.shape[1]
        windows = max(1, math.ceil((frames - _OVERLAP) / _HOP))
        # heartlib drops the last window at 424, 744, ... frames, and so the last 52 frames.
        if frames > _WINDOW and frames % _HOP == 2 * _OVERLAP:
            windows -= 1
        codes, latents, context = torch.tensor(codes).long(), [], torch.empty(1, 0, 256)
        for index in range(windows):
            noise = np.random.RandomState(seed + index).standard_normal((1, 2 * _WINDOW, 256))
            condition = self._condition(codes[:, (index * _HOP + torch.arange(_WINDOW)) % frames])
            noise = torch.tensor(noise, dtype=torch.float32)
            latents.append(self._solve(noise, context, condition, steps, guidance))
            context = latents[-1][:, -2 * _OVERLAP :]
        pieces = (self.waveform(each[0].T.unflatten(0, (2, -1)))[:, 0] for each in latents)
        audio, shared = next(pieces), _OVERLAP * _FRAME_SAMPLES
        fade = torch.linspace(0, 1, shared, dtype=torch.float64)
        for piece in pieces:
            audio[:, -shared:] = audio[:, -shared:] * (1 - fade) + piece[:, :shared] * fade
            audio = torch.cat([audio, piece[:, shared:]], 1)
        return audio[:, : frames * _FRAME_SAMPLES].cpu().numpy(), torch.cat(latents).cpu().numpy()

    def _condition(self, codes):
        weights, root = self._weights, "flow_matching.vq_embed"
        books = (
            weights[f"{root}.layers.{n}._codebook.embed"][0, row] for n, row in enumerate(codes)
        )
        x = weights.linear(f"{root}.project_out", sum(books))
        return weights.linear("flow_matching.cond_feature_emb", x).repeat_interleave(2, 0)[None]

    def _solve(self, noise, context, condition, steps, guidance):
        known, x, times = context.shape[1], noise.clone(), torch.linspace(0, 1, steps + 1)
        padded = F.pad(context, (0, 0, 0, x.shape[1] - known))
        if guidance > 1:
            condition = torch.cat([torch.zeros_like(condition), condition])
        rows = len(condition)
        for time, step in zip(times[:-1], times.diff(), strict=True):
            x[:, :known] = (1 - (1 - 1e-6) * time) * noise[:, :known] + time * context
            inputs = torch.cat([x.expand(rows, -1, -1), padded.expand(rows, -1, -1), condition], 2)
            flow = self.estimate(inputs, time.repeat(rows))
            x = x + step * (flow[0] + guidance * (flow[1] - flow[0]) if guidance > 1 else flow)
        x[:, :known] = context
        return x

    def estimate(self, inputs: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
        """[rows, latents, latent + context + condition] at [rows] times, to velocities."""
        x = self._stage("", self._project("proj_in", inputs), times)
        x = self._stage("_2", self._project("connection_proj", torch.cat([inputs, x], 2)), times)
        return self._project("proj_out", x)

    def _project(self, name, x):
        weights, name = self._weights, f"flow_matching.estimator.{name}"
        x = F.conv1d(
            x.mT, weights[f"{name}.ffn_1.weight"], weights[f"{name}.ffn_1.bias"], padding=1
        )
        return weights.linear(f"{name}.ffn_2", x.mT * 3**-0.5)

    def _stage(self, stage, x, times):
        weights, linear, root = self._weights, self._weights.linear, "flow_matching.estimator"
        angles = times[:, None] * (-math.log(10_000) * torch.arange(256) / 256).exp() * 1000
        embedder = f"{root}.adaln_single{stage}.emb.timestep_embedder"
        time = linear(f"{embedder}.linear_1", torch.cat([angles.cos(), angles.sin()], 1))
        time = linear(f"{embedder}.linear_2", F.silu(time))[:, None]
        shared = linear(f"{root}.adaln_single{stage}.linear", F.silu(time)).view(len(x), 6, -1)
        for index in range(weights.config[f"num_layers{stage}"]):
            block = f"{root}.transformer_blocks{stage}.{index}"
            modulation = (weights[f"{block}.scale_shift_table"] + shared).split(1, 1)
            for name, branch, (shift, scale, gate) in (
                ("attn", self._attend, modulation[:3]),
                ("mlp", self._feed, modulation[3:]),
            ):
                h = _rms(x, 1e-6) * weights[f"{block}.{name}_norm.weight"]
                x = x + gate * branch(f"{block}.{name}", h * (1 + scale) + shift)
        shift, scale = (weights[f"{root}.scale_shift_table{stage}"] + time).split(1, 1)
        return F.layer_norm(x, x.shape[2:], eps=1e-6) * (1 + scale) + shift

    def _attend(self, name, x):
        linear, heads = self._weights.linear, (self._weights.config["num_attention_heads"], -1)
        q, k, v = (linear(f"{name}.{n}_proj", x).unflatten(2, heads).transpose(1, 2) for n in "qkv")
        length, width = size = q.shape[2:]
        if size not in self._turns:
            self._turns[size] = _turns(length, 1 / 10_000 ** (torch.arange(0, width, 2) / width))
        q, k = (_rotate(each, *self._turns[size]) for each in (q, k))
        x = F.scaled_dot_product_attention(q, k, v)
        return linear(f"{name}.o_proj", x.transpose(1, 2).flatten(2))

    def _feed(self, name, x):
        linear = self._weights.linear
        return linear(f"{name}.down", F.silu(linear(f"{name}.gate", x)) * linear(f"{name}.up", x))

    def waveform(self, latents: torch.Tensor) -> torch.Tensor:
        """[channels, 128, latents] to [channels, 1, samples]."""
        weights, root = self._weights, "scalar_model.decoder"
        x = F.conv1d((9 * latents).round() / 9, *self._filter(f"{root}.0"), padding="same")
        for stage, stride in enumerate(weights.config["upsample_factors"], 1):
            x = F.conv_transpose1d(x, *self._filter(f"{root}.{stage}.up_conv.layer"), stride)
            x = x[..., :-stride]
            for index, dilation in enumerate((1, 3, 5, 7, 9)):
                unit = f"{root}.{stage}.convs.{index}"
                h = self._causal(f"{unit}.conv1", x, dilation)
                h = self._causal(f"{unit}.conv2", h.prelu(weights[f"{unit}.activation1.weight"]))
                x = x + h.prelu(weights[f"{unit}.activation2.weight"])
        x = self._causal(f"{root}.6.conv", x.mT.repeat_interleave(2, 1).mT)
        return self._causal(f"{root}.7", x.prelu(weights[f"{root}.6.activation.weight"]))

    def _causal(self, name, x, dilation=1):
        weight, bias = self._filter(name)
        x = F.pad(x, (dilation * (weight.shape[2] - 1), 0))
        return F.conv1d(x, weight, bias, dilation=dilation)

    def _filter(self, name):
        weights, parts = self._weights, f"{name}.parametrizations.weight.original"
        if (weight := weights.get(f"{name}.weight")) is None:
            # heartlib never folds weight norm, so every call pays for it.
            weight = torch._weight_norm(weights[f"{parts}1"], weights[f"{parts}0"])
        return weight, weights[f"{name}.bias"]
