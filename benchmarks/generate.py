"""`generate` through Triton and the async client, against other libraries called in-process."""

import argparse
import asyncio
import random
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
import transformers

import corpus
from race import OURS, Course, Peer, as_callers, build, note, race
from slipway import AsyncClient
from slipway_build import launcher, source

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By the number of streams.
REQUESTS = {1: 2, 4: 8, 16: 16}
ROUNDS = {"distinct": 5, "mixed": 3}
_JUDGED_REPLIES = 3


class Workloads:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")

    def distinct(self, rng: random.Random, tokens: int = 128, written: int = 64) -> dict:
        return self._item(self._text(rng, tokens), written)

    def mixed(self, rng: random.Random) -> dict:
        system = f"Answer questions on Python. Background: {self._text(random.Random(0), 200)}"
        question = f"Explain this in plain words: {self._text(rng, rng.randint(16, 384))}"
        turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        text = self._tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, tokenize=False
        )
        return self._item(text, rng.randint(16, 128))

    @torch.inference_mode()
    def errors(self, items: list, answers: np.ndarray) -> list[float]:
        """The mean nats by which fp32 prefers its own choice to the token that was written."""
        gaps = []
        for item, row in zip(items[:_JUDGED_REPLIES], answers, strict=False):
            written = row[2 : 2 + item["count"]].astype(int).tolist()
            ids = torch.tensor([item["ids"] + written[:-1]])
            logits = self._reference(ids, logits_to_keep=len(written)).logits[0]
            gaps += (logits.amax(1) - logits[range(len(written)), written]).tolist()
        return [np.mean(gaps)]

    def _text(self, rng: random.Random, tokens: int) -> str:
        ids = self._tokenizer(" ".join(corpus.draw(max(40, tokens // 20), rng.random())))[
            "input_ids"
        ]
        return self._tokenizer.decode(ids[:tokens])

    def _item(self, text: str, count: int) -> dict:
        return {"text": text, "ids": self._tokenizer(text)["input_ids"], "count": count}


def served(address: str, is_streamed: bool, streams: int, items: list):
    """Rows as the peers give them. A stream has no ids, and a whole answer no first token."""

    async def ask(client, item):
        options = {"max_tokens": item["count"], "temperature": 0, "ignore_eos": True}
        row, sent = np.full(2 + max(one["count"] for one in items), np.nan), time.perf_counter()
        if is_streamed:
            times = [
                time.perf_counter() async for _ in client.stream("chat", item["text"], **options)
            ]
            row[:2] = times[0] - sent, times[-1] - times[0]
        else:
            row[2 : 2 + item["count"]] = (
                await client.generate("chat", item["text"], **options)
            ).token_ids
        return row

    async def run():
        async with AsyncClient(address) as client:
            await client.wait_ready()
            start = time.perf_counter()
            rows = await as_callers(partial(ask, client), items, streams)
            return np.array(rows), time.perf_counter() - start

    return asyncio.run(run())


def peers(peer: Peer, streams: int, shares: bool) -> dict:
    """Which of openvino-genai's settings is best depends on the load, so each has a row."""
    run = partial(peer.run, streams=streams)
    genai = partial(run, library="openvino-genai", reuse=shares)
    return {
        "openvino-genai, bf16 hint": partial(genai, precision="bf16", lookup=0),
        "openvino-genai, f32 hint": partial(genai, precision="f32", lookup=0),
        "openvino-genai, prompt lookup": partial(genai, precision="f32", lookup=3),
        "llama.cpp": partial(run, library="llama.cpp", slots=streams),
        "transformers": partial(run, library="transformers", precision="bfloat16"),
    }


def report(contestants: dict, course: Course, rounds: int) -> str:
    """The race's table, with each contestant's median latencies."""
    latencies = defaultdict(list)

    def watched(name, items):
        rows, seconds = contestants[name](items)
        for item, (first, rest) in zip(items, rows[:, :2], strict=True):
            latencies[name].append((first, rest / (item["count"] - 1)))
        return rows, seconds

    header, rule, *lines = race(
        {n: partial(watched, n) for n in contestants}, course, rounds, warm=1
    ).splitlines()
    for place, name in enumerate(contestants):
        first, between = 1000 * np.median(latencies[name], 0)
        lines[place] += f" {first:,.0f} | {between:.1f} |"
    table = [f"{header} First token, ms | Between tokens, ms |", f"{rule}---|---|", *lines]
    return "\n".join(table).replace(" nan |", " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--streams", type=int, nargs="+", choices=REQUESTS, default=[*REQUESTS])
    parser.add_argument("--workloads", nargs="+", choices=ROUNDS, default=[*ROUNDS])
    arguments = parser.parse_args()
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = source.resolve(MODEL, None, work).folder
        print(f"Built in {build(MODEL, '--name', 'chat', '--repo', work / 'models'):.0f} s.\n")
        workloads = Workloads(folder)
        # A server each, or the second would find the first one's prompts in the cache.
        whole, streamed = (stack.enter_context(launcher.serve(work / "models")) for _ in "ab")

        def errors(items, rows):
            return [np.nan] if np.isnan(rows[0, 2]) else workloads.errors(items, rows)

        for name, streams in product(arguments.workloads, arguments.streams):

            def draw(seed, name=name, streams=streams):
                rng = random.Random(f"{name} {streams} {seed}")
                return [getattr(workloads, name)(rng) for _ in range(REQUESTS[streams])]

            course = Course(
                draw,
                errors,
                "Tokens",
                "shortfall, nats",
                lambda items: sum(i["count"] for i in items),
            )
            note(f"Racing on {name} prompts, {streams} at a time")
            with Peer(arguments.peer_python, "generate_peers.py", folder, work) as peer:
                contestants = {
                    OURS: partial(served, whole.address, False, streams),
                    f"{OURS}, streamed": partial(served, streamed.address, True, streams),
                    **peers(peer, streams, name == "mixed"),
                }
                table = report(contestants, course, arguments.rounds or ROUNDS[name])
            print(f"### {name.capitalize()} prompts, {streams} at a time\n\n{table}\n", flush=True)


if __name__ == "__main__":
    main()
