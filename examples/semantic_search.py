"""Serve the built `minilm`, search a few texts with it, and time it against its source library."""

import statistics
import time
from functools import partial
from pathlib import Path

import transformers
from sentence_transformers import SentenceTransformer

from slipway import Client
from slipway_build import launcher, source
from slipway_build.recipe import Recipe
from slipway_build.text.samples import BUNDLED_TEXTS, read_texts

REPOSITORY = Path(__file__).parent.parent / "model_repository"
DOCUMENTS = [
    "A slipway is a ramp down which a finished hull slides into the water.",
    "Sourdough rises slowly because wild yeast does the work.",
    "A dry dock is pumped empty so that a vessel's bottom can be repaired.",
    "Compound interest makes early savings worth the most.",
    "Bees tell each other where flowers are by dancing.",
    "A load balancer spreads requests over several servers.",
]
QUERIES = [
    "What is a slipway for?",
    "how do insects communicate",
    "baking bread at home",
]


def search(client: Client) -> None:
    # This model's vectors have length 1, so a dot product is a cosine.
    similarities = client.embed("minilm", QUERIES) @ client.embed("minilm", DOCUMENTS).T
    for query, scores in zip(QUERIES, similarities, strict=True):
        print(f"\n{query}")
        for index in scores.argsort()[::-1][:2]:
            print(f"  {scores[index]:.2f}  {DOCUMENTS[index]}")


def compare_speed(client: Client) -> None:
    recipe = Recipe.read(REPOSITORY / "minilm.toml")
    folder = source.of_recipe(recipe, REPOSITORY).folder
    transformers.logging.disable_progress_bar()
    library = SentenceTransformer(str(folder), device="cpu")
    texts = read_texts(BUNDLED_TEXTS)
    contestants = {
        "Slipway, over gRPC": partial(client.embed, "minilm", texts, truncate=True),
        "sentence-transformers, its defaults": partial(library.encode, texts),
    }
    rates = {name: [] for name in contestants}
    for _ in range(4):
        for name, embed in contestants.items():
            start = time.perf_counter()
            embed()
            rates[name].append(len(texts) / (time.perf_counter() - start))
    ours, theirs = (statistics.median(rounds[1:]) for rounds in rates.values())
    print()
    for name, rate in zip(contestants, (ours, theirs), strict=True):
        print(f"{rate:6,.0f} texts/s  {name}")
    print(f"Speed-up: {ours / theirs:.1f}x. docs/benchmarks.md has stronger peers.")


if __name__ == "__main__":
    with launcher.serve(REPOSITORY) as server, Client(server.address) as client:
        search(client)
        compare_speed(client)
