"""`music` through Triton, against heartlib's algorithm in eager PyTorch, on random weights."""

import argparse
import tempfile
import time
from contextlib import ExitStack, closing
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np

import corpus
import music_baseline
import music_source
from race import OURS, Course, build, megabytes, note, race, timed
from slipway import Client
from slipway_build import launcher

TAGS, LYRIC_TOKENS = "piano,calm", 300
TIMED_FRAMES, WINDOW_FRAMES = 25, 372
# Backbone, depth decoder, and the estimator's two stages. The published are 28, 3, 24 and 6.
SHORT_LAYERS = (7, 1, (4, 1))
BASELINE = "Eager PyTorch"


def lyrics(seed: int) -> str:
    """The random checkpoint's tokenizer has a token for each byte."""
    return " ".join(corpus.draw(20, seed)).encode("ascii", "ignore")[:LYRIC_TOKENS].decode()


def after_first(frames, items: list) -> tuple[np.ndarray, float]:
    """The first frame also costs the prompt, so the clock starts after it."""
    with closing(frames(items[0])) as made:
        next(made)
        start = time.perf_counter()
        assert len(list(islice(made, TIMED_FRAMES))) == TIMED_FRAMES
        return np.zeros(0), time.perf_counter() - start


def race_generators(client: Client, folder: Path, rounds: int) -> str:
    baseline = music_baseline.Generator(folder)
    frames = {
        OURS: lambda text: client.stream_music("song", lyrics=text, tags=TAGS),
        f"{BASELINE}, bf16": lambda text: baseline.frames(text, TAGS, TIMED_FRAMES + 1),
    }
    course = Course(
        lambda seed: [lyrics(seed)], lambda *_: [], "Frames", "", lambda _: TIMED_FRAMES
    )
    table = race(
        {name: partial(after_first, own) for name, own in frames.items()}, course, rounds, 1
    )
    # Sampled songs cannot be compared. The build's gate has the generator's error.
    return "\n".join(line.rsplit("|", 2)[0] + "|" for line in table.splitlines())


def race_codecs(client: Client, folder: Path, rounds: int) -> str:
    baseline = music_baseline.Codec(folder)

    def codes(seeds: list) -> np.ndarray:
        return np.random.default_rng(seeds[0]).integers(8192, size=(8, WINDOW_FRAMES))

    @cache
    def reference(seed: int) -> tuple[np.ndarray, float]:
        return timed(lambda seeds: baseline.decode(codes(seeds))[0])([seed])

    def errors(seeds: list, audio: np.ndarray) -> list[float]:
        wanted = reference(*seeds)[0]
        return [np.linalg.norm(audio - wanted) / np.linalg.norm(wanted)]

    contestants = {
        OURS: timed(lambda seeds: client.music("song", codes=codes(seeds), seed=0).audio),
        f"{BASELINE}, fp32": lambda seeds: reference(*seeds),
    }
    course = Course(lambda seed: [seed], errors, "Frames", "audio error", lambda _: WINDOW_FRAMES)
    return race(contestants, course, rounds, 0)


def whole_song(client: Client, seconds: float) -> str:
    start, heard = time.perf_counter(), []
    for piece in client.stream_music("song", lyrics=lyrics(0), tags=TAGS, seconds=seconds):
        if piece.audio.size:
            heard.append((time.perf_counter() - start, piece.audio.shape[1] / piece.sample_rate))
    taken, length = heard[-1][0], sum(length for _, length in heard)
    return (
        f"A song of {length:.0f} s took {taken:.0f} s, a real-time factor of {taken / length:.2f}. "
        f"Its first audio came after {heard[0][0]:.0f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="all the published layers")
    parser.add_argument("--target", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--rounds", type=int, default=2, help="0 leaves the baseline out")
    parser.add_argument("--seconds", type=float, default=29, help="of the whole song")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        note("Writing the checkpoint")
        music_source.write(folder := work / "song", *(() if arguments.full else SHORT_LAYERS))
        taken = build(folder, "--repo", work / "models", "--target", arguments.target)
        print(f"Built in {taken:.0f} s.\n", flush=True)
        server = stack.enter_context(launcher.serve(work / "models"))
        client = stack.enter_context(Client(server.address))
        print(whole_song(client, arguments.seconds))
        print(f"The server holds {megabytes(server.process.pid):,.0f} MB.\n", flush=True)
        if arguments.rounds and arguments.target == "cpu":
            print(
                f"### Generator\n\n{race_generators(client, folder, arguments.rounds)}\n",
                flush=True,
            )
            print(f"### Codec\n\n{race_codecs(client, folder, arguments.rounds)}")


if __name__ == "__main__":
    main()
