"""The races of gpu.py. Every contestant goes from text to final answers on the host."""

import json
import random
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import batched, islice
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

import corpus
import decide_source
import generate_source
import music_baseline
import music_source
from decide_peers import Package, as_rows
from music import TAGS, WINDOW_FRAMES, lyrics
from race import OURS, Course, fastest, timed
from race import race as paused_race
from slipway import calls, completions, songs
from slipway_backend.tasks import Model

HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}
NEW_TOKENS, PROMPT_CHARACTERS = 64, 600
SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
TIMED_FRAMES = 50

# No threads spin here, and an idle card would lower its clock.
race = partial(paused_race, pause=0)
Tables = Iterator[tuple[str, str]]


def served(model: Model, asked: list[Callable[[], calls.Call]], in_flight: int) -> list:
    """The calls' results. As in Triton, one thread hands the requests over."""
    made, futures, answered = [], [], SimpleQueue()
    for make in asked:
        made.append(make())
        for request in made[-1].requests:
            if len(futures) >= in_flight:
                answered.get()
            futures.append(model.submit(request))
            futures[-1].add_done_callback(answered.put)
    responses = (future.result() for future in futures)
    return [call.merge(list(islice(responses, len(call.requests)))) for call in made]


def against_best(ours: Callable, peers: dict[str, Callable], course: Course, rounds: int) -> str:
    settings = {name: timed(run) for name, run in peers.items()}
    best = fastest(settings, course)
    return race({OURS: timed(ours), best: settings[best]}, course, rounds)


def embed(model: Model, source: Path, device: str, rounds: int) -> Tables:
    def library(dtype: torch.dtype) -> SentenceTransformer:
        return SentenceTransformer(str(source), device=device, model_kwargs={"dtype": dtype})

    def peer(own: SentenceTransformer, waiting: int, batch: int, texts: list) -> np.ndarray:
        """It sorts by length all the texts that wait."""
        parts = (
            own.encode(list(some), batch_size=batch, convert_to_tensor=True).float().cpu()
            for some in batched(texts, waiting)
        )
        return np.concatenate(list(parts))

    def ours(size: int, in_flight: int, texts: list) -> np.ndarray:
        asked = [partial(calls.embed, "m", some, True, None) for some in batched(texts, size)]
        return np.concatenate(served(model, asked, in_flight))

    def errors(texts: list, found: np.ndarray) -> np.ndarray:
        rows = np.array([wanted[text] for text in texts], float)
        return 1 - (rows * found).sum(1) / np.linalg.norm(found.astype(float), axis=1)

    pool, libraries = corpus.paragraphs(), {name: library(own) for name, own in HALVES.items()}
    wanted = dict(zip(pool, library(torch.float32).encode(pool), strict=True))
    for title, count, run, waiting, batches in (
        ("One text at a time", 128, partial(ours, 1, 1), 1, [1]),
        ("64 callers, one text each", 2048, partial(ours, 1, 64), 64, [32, 64]),
        ("One call of 4,096 texts", 4096, partial(ours, 4096, calls.IN_FLIGHT), 4096, [128, 512]),
    ):
        peers = {
            f"sentence-transformers {name}, batch {batch}": partial(peer, own, waiting, batch)
            for name, own in libraries.items()
            for batch in batches
        }
        course = Course(partial(_draw, pool, count), errors, "Texts", "1 - cosine")
        yield title, against_best(run, peers, course, rounds)


def decide(model: Model, source: Path, device: str, rounds: int) -> Tables:
    def peer(package: Package, waiting: int, batch: int, items: list) -> np.ndarray:
        order = sorted(range(len(items)), key=lambda n: (n // waiting, len(json.dumps(items[n]))))
        answers = [a for some in batched(order, batch) for a in package([items[n] for n in some])]
        return as_rows(answers)[np.argsort(order)]

    def ours(in_flight: int, items: list) -> np.ndarray:
        asked = [partial(calls.decide, "m", [text], tasks, False) for text, tasks in items]
        answers = (answer.values() for (answer,) in served(model, asked, in_flight))
        return as_rows([[p for task in own for p in task.scores.values()] for own in answers])

    def errors(items: list, found: np.ndarray) -> np.ndarray:
        return abs(found - [wanted[json.dumps(item)] for item in items]).max(1)

    pool = decide_source.Requests(source).mixed()
    exact = peer(Package(str(source), "f32", device), len(pool), 8, pool)
    wanted = dict(zip(map(json.dumps, pool), exact, strict=True))
    for title, count, callers, batches in (
        ("One request at a time", 16, 1, [1]),
        ("64 callers", 256, 64, [16, 32, 64]),
    ):
        peers = {
            f"gliner2 {name}, batch {batch}": partial(
                peer, Package(str(source), name, device), callers, batch
            )
            for name in HALVES
            for batch in batches
        }
        course = Course(partial(_draw, pool, count), errors, "Requests", "probability error")
        yield title, against_best(partial(ours, callers), peers, course, rounds)


def generate(model: Model, source: Path, device: str, rounds: int) -> Tables:
    def library(dtype: torch.dtype) -> transformers.PreTrainedModel:
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(device)

    def padded(prompts: list) -> transformers.BatchEncoding:
        return tokenizer(prompts, padding=True, return_tensors="pt").to(device)

    def peer(options: dict, prompts: list) -> np.ndarray:
        """All in one batch, which ends together: its best case."""
        ids = half.generate(
            **padded(prompts), max_new_tokens=NEW_TOKENS, do_sample=bool(options), **options
        )[:, -NEW_TOKENS:].tolist()
        tokenizer.batch_decode(ids)
        return np.array(ids)

    def ours(options: dict, prompts: list) -> np.ndarray:
        options = {"temperature": 0, **options, "max_tokens": NEW_TOKENS, "ignore_eos": True}
        asked = [partial(completions.generate, "m", own, options, False) for own in prompts]
        return np.array([answer.token_ids for answer in served(model, asked, len(prompts))])

    @torch.inference_mode()
    def errors(top_k: int, prompts: list, written: np.ndarray) -> np.ndarray:
        """How far each token's fp32 logit is under the lowest that could have been chosen."""
        given, new = padded(prompts), torch.tensor(written, device=device).long()
        ids = torch.cat([given.input_ids, new[:, :-1]], 1)
        mask = torch.nn.functional.pad(given.attention_mask, (0, NEW_TOKENS - 1), value=1)
        logits = exact(ids, mask, logits_to_keep=NEW_TOKENS).logits
        lowest = logits.topk(top_k).values[..., -1:]
        return (lowest - logits.gather(2, new[..., None])).flatten().cpu().numpy()

    def prompts(count: int, seed: int) -> list[str]:
        """No two begin alike, so none is found in the cache."""
        texts = (" ".join(corpus.draw(20, 100 * seed + n)) for n in range(count))
        return [f"{next(numbers)}. {text}"[:PROMPT_CHARACTERS] for text in texts]

    numbers = iter(range(1 << 30))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
    half, exact = library(torch.bfloat16), library(torch.float32)
    for title, count, options in (
        ("One prompt, greedy", 1, {}),
        ("32 prompts, greedy", 32, {}),
        ("32 prompts, sampled", 32, SAMPLING),
    ):
        course = Course(
            partial(prompts, count),
            partial(errors, options.get("top_k", 1)),
            "Tokens",
            "logit shortfall",
            lambda items: len(items) * NEW_TOKENS,
        )
        contestants = {OURS: ours, "transformers bf16": peer}
        timers = {name: timed(partial(run, options)) for name, run in contestants.items()}
        yield title, race(timers, course, rounds, 2)


def music(model: Model, source: Path, device: str, rounds: int) -> Tables:
    def ours(**song: object) -> dict:
        return model.submit(songs.music("m", song, False).requests[0]).result()

    def our_codes(texts: list) -> np.ndarray:
        """A trace leaves the codec out."""
        song = {"lyrics": texts[0], "tags": TAGS, "ignore_eos": True, "trace": "logits"}
        return ours(**song, seconds=(TIMED_FRAMES - 1) * 0.08)["codes"]

    def peer_codes(texts: list) -> np.ndarray:
        return torch.stack(list(generator.frames(texts[0], TAGS, TIMED_FRAMES)), 1).cpu().numpy()

    def code_errors(texts: list, codes: np.ndarray) -> np.ndarray:
        """As `generate`'s, by the baseline's logits."""
        chosen = torch.tensor(codes.T, device=device).long()
        logits = generator.logits(texts[0], TAGS, chosen)
        lowest = logits.topk(50).values[..., -1:]
        return (lowest - logits.gather(2, chosen[..., None])).flatten().cpu().numpy()

    def peer_audio(codes: np.ndarray) -> np.ndarray:
        # The engine has turned TF32 off for the process, and heartlib leaves it on.
        with torch.device(device), torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            return codec.decode(codes)[0]

    def codes(seed: int) -> np.ndarray:
        return np.random.default_rng(seed).integers(8192, size=(8, WINDOW_FRAMES))

    def audio_errors(seeds: list, audio: np.ndarray) -> list[float]:
        return [np.linalg.norm(audio - wanted(*seeds)) / np.linalg.norm(wanted(*seeds))]

    with torch.device(device):
        generator, codec = music_baseline.Generator(source), music_baseline.Codec(source)
    wanted = cache(lambda seed: peer_audio(codes(seed)))
    course = Course(
        lambda seed: [lyrics(seed)],
        code_errors,
        "Frames",
        "logit shortfall",
        lambda _: TIMED_FRAMES,
    )
    contestants = {OURS: timed(our_codes), "Eager PyTorch, bf16": timed(peer_codes)}
    yield "Generator, one song", race(contestants, course, rounds, 1)
    course = Course(
        lambda seed: [seed], audio_errors, "Frames", "audio error", lambda _: WINDOW_FRAMES
    )
    contestants = {
        OURS: timed(lambda seeds: ours(codes=codes(*seeds), seed=0)["audio"]),
        "Eager PyTorch, fp32": timed(lambda seeds: peer_audio(codes(*seeds))),
    }
    yield "Codec, one window", race(contestants, course, rounds, 1)


def _draw(pool: list, count: int, seed: int) -> list:
    return random.Random(seed).choices(pool, k=count)


def _write_minilm(folder: Path) -> None:
    SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").save(str(folder))


class Task(NamedTuple):
    write: Callable[[Path], None]
    # For its recipe.
    options: dict
    races: Callable[[Model, Path, str, int], Tables]


TASKS = {
    "embed": Task(_write_minilm, {"precision": "bf16"}, embed),
    "decide": Task(decide_source.write, {}, decide),
    "generate": Task(generate_source.write, {"precision": "bf16"}, generate),
    "music": Task(music_source.write, {}, music),
}
