"""The music model's networks against heartlib's outputs, and its scheduling, with no server."""

from contextlib import closing, contextmanager

import numpy as np
import pytest

import songs
from decoders import traced_recorder
from slipway import InvalidRequest, Overloaded, SlipwayError
from slipway.songs import join, music
from slipway_backend import engines
from slipway_backend.cores import Threads
from slipway_backend.manifest import Deployment
from slipway_backend.music import budget, waveform
from slipway_backend.music.codec import HOP, WINDOW, Codec
from slipway_backend.music.estimator import Estimator
from slipway_backend.music.generator import Generator
from slipway_backend.music.parts import Parts
from slipway_backend.music.prompt import SLOT, Prompts
from slipway_backend.networks import replays
from slipway_backend.networks.weights_file import Weights
from slipway_backend.tasks import Model
from slipway_backend.tasks.music import Settings
from slipway_build import source
from slipway_build.music import parts
from slipway_build.music.files import Files
from songs import EXPECTED, FRAME_SAMPLES, GREEDY, WORDS, distance

both_engines = pytest.mark.parametrize("engine", ["openvino", "torch"])
QUICK = {"tags": "piano", "ignore_eos": True, "codec_steps": 1, "seed": 0}


def written(checkpoint, folder, precision="f32"):
    found = parts.read(source.resolve(str(checkpoint), None, folder))
    files = Files(found)
    graphs = files.write(folder, {"generator": precision, "estimator": precision})
    settings = Settings(
        generator=found.generator, codec=found.codec, sizes=files.sizes, queue_requests=16
    )
    return graphs, settings


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("music")
    return folder, *written(songs.CHECKPOINT, folder)


@contextmanager
def serving(folder, graphs, settings, engine="openvino", precision="f32", **changes):
    """Yields a function that submits `music`'s arguments."""
    fields = {"graphs": graphs, "f32_graphs": {}, "settings": settings.model_dump() | changes}
    deployment = Deployment(task="music", engine=engine, precision=precision, streams=1, **fields)

    def submit(cancelled=bool, emit=None, **arguments):
        return model.submit(music("m", arguments, bool(emit)).requests[0], cancelled, emit)

    with closing(Model(folder, deployment, folder)) as model:
        yield submit


def compiler(built, engine, role):
    weights = Weights(built[0] / built[1][role])
    return engines.get(engine).Compiler(weights, "f32", Threads.fit(1), None)


def spy(monkeypatch, kind, method, note):
    original = getattr(kind, method)

    def noted(self, *arguments):
        note(self, *arguments)
        return original(self, *arguments)

    monkeypatch.setattr(kind, method, noted)


def test_the_prompt_is_heartlibs(built):
    prompts = Prompts(built[0] / "tokenizer.json", built[2].generator)
    ids = prompts.encode(**WORDS)
    assert [ids.index(SLOT)] == EXPECTED["reference_slot"].tolist()
    assert np.maximum(ids, 0).tolist() == EXPECTED["prompt_ids"].tolist()
    assert prompts.encode(f"<tag>{WORDS['tags']}</tag>", WORDS["lyrics"]) == ids


@both_engines
def test_the_estimator_agrees(built, engine):
    own = compiler(built, engine, "estimator")
    found = Estimator(own, built[2].codec, 12)(EXPECTED["estimator_input"][0], 0.3)
    assert distance(found, EXPECTED["estimator_output_t03"][0]) < 1e-4


@both_engines
@pytest.mark.parametrize("piece_values", [1 << 21, 160])
def test_the_waveform_agrees_in_pieces_of_any_size(built, engine, piece_values, monkeypatch):
    monkeypatch.setattr(waveform, "PIECE_VALUES", piece_values)
    own = compiler(built, engine, "sound")
    decoder = waveform.Waveform(own, built[2].codec, 6)
    for latents, (wanted,) in zip(EXPECTED["scalar_input"], EXPECTED["scalar_output"], strict=True):
        assert distance(np.concatenate([*decoder.decode(latents.T, 4)]), wanted) < 1e-4
        assert distance(np.concatenate([*decoder.decode(latents.T, 1)]), wanted[:1920]) < 1e-4


def test_heartlibs_latents_give_its_audio(built, monkeypatch):
    def solve(self, codes, window, earlier, flow):
        yield
        return EXPECTED["codec_latents"][window]

    monkeypatch.setattr(Codec, "solve", solve)
    with serving(*built) as submit:
        audio = submit(codes=EXPECTED["codec_codes"]).result(60)["audio"]
    np.testing.assert_allclose(audio[:, ::101], EXPECTED["audio_every_101st"], atol=1e-5)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_pytorch_agrees(built, is_recorded, monkeypatch):
    if is_recorded:
        monkeypatch.setattr(replays, "_recorder", traced_recorder([]))
    with serving(*built, "torch") as submit:
        logits = submit(**GREEDY, trace="logits").result(60)
        latents = submit(codes=EXPECTED["codec_codes"], seed=0, trace="latents").result(60)
    assert np.array_equal(logits["codes"], EXPECTED["greedy_codes"])
    assert distance(logits["trace"], EXPECTED["guided_logits"]) < 1e-4
    assert distance(latents["trace"], EXPECTED["codec_latents"]) < 1e-4


@both_engines
@pytest.mark.parametrize("precision", ["f16", "bf16", "int8"])
def test_lower_precisions_are_near(tmp_path, engine, precision):
    with serving(
        tmp_path, *written(songs.CHECKPOINT, tmp_path, precision), engine, precision
    ) as submit:
        logits = submit(**WORDS, codes=EXPECTED["greedy_codes"], trace="logits").result(60)
        latents = submit(codes=EXPECTED["codec_codes"], seed=0, trace="latents").result(60)
    assert 1e-5 < distance(logits["trace"], EXPECTED["guided_logits"]) < 0.05
    assert 1e-5 < distance(latents["trace"], EXPECTED["codec_latents"]) < 0.05


def test_songs_share_runs_and_each_is_as_it_would_be_alone(built, monkeypatch):
    batches = []
    spy(monkeypatch, Generator, "write", lambda self, drafts: batches.append(len(drafts)))
    asked = [
        {
            **QUICK,
            "lyrics": "la " * (n * 19),
            "seconds": 2 + n % 3,
            "seed": n,
            "guidance": 1 + n % 3,
        }
        for n in range(10)
    ]
    with serving(*built) as submit:
        together = [future.result(60) for future in [submit(**one) for one in asked]]
        assert max(batches) == 8
        for one, wanted in zip(asked, together, strict=True):
            alone = submit(**one).result(60)
            assert all(np.array_equal(alone[name], wanted[name]) for name in ("codes", "audio"))


def test_no_guidance_is_the_limit_of_a_little(built):
    with serving(*built) as submit:
        none, little = (
            submit(**WORDS, codes=EXPECTED["greedy_codes"], trace="logits", guidance=g).result(60)
            for g in (1, 1.000001)
        )
    assert distance(none["trace"], little["trace"]) < 1e-4
    assert distance(none["trace"], EXPECTED["guided_logits"]) > 0.01


@pytest.mark.parametrize("saver", [False, True])
def test_windows_are_sent_as_they_fill_unless_memory_is_saved(built, saver, monkeypatch):
    pieces, loaded, frames = [], [], WINDOW + HOP + 3
    for part in ("generator", "codec"):
        spy(
            monkeypatch,
            Parts,
            part,
            lambda self: loaded.append(bool(self._generator and self._codec)),
        )
    with serving(*built, memory_saver=saver) as submit:
        for _ in range(2):
            pieces.clear()
            pieces.append(
                submit(**QUICK, seconds=(frames - 1) * 0.08, emit=pieces.append).result(60)
            )
        song = join(pieces)
        again = submit(codes=song.codes, seed=0, codec_steps=1).result(60)
    heard_after = [place for place, piece in enumerate(pieces) if piece["audio"].size]
    assert heard_after[:2] == ([frames, frames + 1] if saver else [WINDOW, WINDOW + HOP + 1])
    assert any(loaded) != saver
    assert song.audio.shape == (2, frames * FRAME_SAMPLES)
    assert np.array_equal(song.audio, again["audio"])


def biased_to(code, book):
    def change(tensors):
        for stack in ("backbone", "decoder"):
            tensors[f"{stack}.norm.scale"][1:] = 0
        head = tensors["audio_head"][book - 1].T if book else tensors["codebook0_head.weight"]
        # The first channel's sign is not known, so a neighbour takes the other.
        head[code[0], 0], head[code[1], 0] = 1e3, -1e3

    return change


@pytest.mark.parametrize("book", [0, 7])
def test_an_end_code_in_the_first_frame_ends_the_song(tmp_path, book):
    checkpoint = songs.changed(tmp_path / "source", weights=biased_to((65, 68), book))
    with serving(tmp_path, *written(checkpoint, tmp_path)) as submit:
        song = join([submit(**GREEDY).result(60)])
    assert (song.codes.shape, song.audio.shape, song.finish_reason) == ((8, 0), (2, 0), "stop")


def test_the_code_between_the_table_and_the_end_is_never_drawn(tmp_path):
    checkpoint = songs.changed(tmp_path / "source", weights=biased_to((64, 3), 2))
    with serving(tmp_path, *written(checkpoint, tmp_path)) as submit:
        found = submit(**GREEDY, trace="logits").result(60)
    assert (found["trace"].argmax(2) == 64).any() and found["codes"].max() < 64


def test_cancelling_stops_either_part_at_its_next_run(built, monkeypatch):
    frames, runs = [], []
    spy(monkeypatch, Estimator, "__call__", lambda *_: runs.append(1))
    with serving(*built) as submit:
        runs.clear()
        writing = submit(lambda: len(frames) >= 5, frames.append, **QUICK)
        rendering = submit(lambda: len(runs) >= 3, codes=EXPECTED["codec_codes"])
        assert all(isinstance(one.exception(60), SlipwayError) for one in (writing, rendering))
    assert (len(frames), len(runs)) == (5, 3)


def test_given_codes_do_not_overtake_a_song(built):
    with serving(*built) as submit:
        song = submit(**QUICK, seconds=20)
        submit(codes=[[0]] * 8, codec_steps=1).result(60)
        assert song.done()


def test_a_failing_codec_fails_its_song_alone(built, monkeypatch):
    spy(monkeypatch, Codec, "solve", lambda self, codes, window, earlier, flow: 1 / flow.seed)
    with serving(*built) as submit:
        bad, good = (submit(**QUICK | {"seed": seed}, seconds=1) for seed in (0, 1))
        assert isinstance(bad.exception(60), ZeroDivisionError)
        assert good.result(60)["audio"].shape == (2, 13 * FRAME_SAMPLES)


def test_a_budget_bounds_the_cache_and_so_the_songs(built, monkeypatch):
    settings, batches, is_released = built[2], [], False
    with pytest.raises(
        SlipwayError, match=r"generator_mb is 1; with f32 .* needs (\d+)"
    ) as refusal:
        serving(*built, generator_mb=1).__enter__()
    least = int(str(refusal.value).split()[-1].rstrip("."))
    positions = budget.cache_blocks(settings.generator, settings.sizes, "f32", least) // 2 * 32
    spy(monkeypatch, Generator, "write", lambda self, drafts: batches.append(len(drafts)))
    long = {**QUICK, "seconds": positions * 0.08 * 0.6}
    with serving(*built, generator_mb=least, queue_requests=2) as submit:
        with pytest.raises(InvalidRequest, match=f"the limit is {positions:,} together"):
            submit(**QUICK, seconds=positions * 0.08)
        with pytest.raises(Overloaded):
            for _ in range(4):
                submit(lambda: is_released, **long)
        is_released = True
    assert max(batches) == 1


@pytest.mark.parametrize("name", parts.FLAVOURS)
def test_published_flavours_need_no_dimensions(tmp_path, name):
    checkpoint = songs.changed(tmp_path / "source", backbone_flavor=name)
    backbone = parts.read(source.resolve(str(checkpoint), None, tmp_path)).generator.backbone
    wanted = {
        "llama-3B": (28, 128),
        "llama-7B": (32, 128),
        "llama-300M": (3, 384),
        "llama-400M": (4, 384),
    }
    assert (len(backbone.layers), backbone.attention.key_size) == wanted[name]
