"""`music` on the real Triton, against heartlib's outputs; its command; and its build."""

import asyncio
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file, save_file

import songs
from harness import refusal, slipway
from slipway import AsyncClient, Client, InvalidRequest, SlipwayError
from slipway_backend.manifest import Manifest
from slipway_backend.networks.weights_file import Weights
from slipway_build import gate, launcher
from slipway_build.tasks import music
from songs import CHECKPOINT, CODEC, EXPECTED, FRAME_SAMPLES, GENERATOR, GREEDY, WORDS, distance

QUICK = {"tags": "piano", "ignore_eos": True, "codec_steps": 1}


def test_the_generator_is_heartlibs(client):
    song = client.music("music", **GREEDY)
    assert np.array_equal(song.codes, EXPECTED["greedy_codes"])
    assert (song.audio.shape, song.sample_rate) == ((2, 25 * FRAME_SAMPLES), 48_000)
    (traced,) = client.trace_music("music", [GREEDY], "logits")
    assert distance(traced["trace"], EXPECTED["guided_logits"]) < 1e-4


def test_the_codec_is_heartlibs(client):
    asked = {"codes": EXPECTED["codec_codes"], "seed": 0}
    (traced,) = client.trace_music("music", [asked], "latents")
    assert distance(traced["trace"], EXPECTED["codec_latents"]) < 1e-4
    audio = client.music("music", **asked).audio
    assert list(audio.shape) == EXPECTED["audio_shape"].tolist()
    # One latent that rounds to another ninth moves 2% of the samples. See test_music_parts.
    assert np.isclose(audio[:, ::101], EXPECTED["audio_every_101st"], atol=1e-5).mean() > 0.9


@pytest.mark.parametrize("frames", [1, 52, 53, 320, 371, 372, 373, 424, 692, 693, 744])
def test_every_frame_has_its_samples(client, frames):
    song = client.music("music", **QUICK, seconds=(frames - 0.5) * 0.08)
    assert (song.codes.shape, song.audio.shape) == ((8, frames), (2, frames * FRAME_SAMPLES))
    assert song.audio[:, -FRAME_SAMPLES:].std() > 0 and song.finish_reason == "length"


def test_pieces_join_to_the_song_that_its_seed_gives_again(client, server):
    async def run(**asked):
        async with AsyncClient(server.address) as other:
            pieces = [piece async for piece in other.stream_music("music", **asked)]
            return np.hstack([p.audio for p in pieces]), (await other.music("music", **asked)).audio

    asked = {**QUICK, "seconds": 33}
    pieces = list(client.stream_music("music", **asked))
    whole = client.music("music", **asked, seed=pieces[0].seed)
    assert np.array_equal(np.hstack([piece.codes for piece in pieces]), whole.codes)
    joined = np.hstack([piece.audio for piece in pieces])
    for audio in (joined, *asyncio.run(run(**asked, seed=whole.seed))):
        assert np.array_equal(audio, whole.audio)
    first_heard = next(place for place, piece in enumerate(pieces) if piece.audio.size)
    assert pieces[first_heard + 1].codes.size
    assert not np.array_equal(client.music("music", **asked).codes, whole.codes)


def test_concurrent_songs_are_as_they_are_alone_and_closed_ones_make_room(client):
    def make(seed):
        return client.music("music", **QUICK, seconds=3, seed=seed).audio

    for _ in range(20):  # more than may run and wait
        with closing(client.stream_music("music", **QUICK, seconds=600)) as pieces:
            next(pieces)
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(make, range(6)))
    assert all(np.array_equal(audio, make(seed)) for seed, audio in enumerate(together))


def test_text_that_names_a_file_is_text(client, tmp_path):
    file, asked = tmp_path / "words.txt", {"seconds": 1, "seed": 0, "ignore_eos": True}
    before = client.music("music", lyrics=str(file), tags=str(file), **asked).codes
    file.write_text("other words")
    assert np.array_equal(
        client.music("music", lyrics=str(file), tags=str(file), **asked).codes, before
    )


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"lyrics": " "}, "lyrics and tags are both empty"),
        (
            {"lyrics": "a" * 7000, "seconds": 120},
            "7,016 tokens .* 1,501 frames; the limit is 8,192 .* 94 s",
        ),
        ({"lyrics": "a" * 9000}, "Shorten the lyrics"),
        ({"lyrics": b"a"}, "lyrics is of type bytes"),
        ({"tags": "a", "seconds": 0}, "seconds is 0; it must be above 0"),
        ({"tags": "a", "guidance": float("nan")}, "guidance is nan"),
        ({"tags": "a", "steps": 3}, "Unknown option 'steps'; music takes seconds, "),
        ({"codes": [[64]] * 8}, "outside the codec's table, 0 to 63"),
        ({"codes": [[1 << 32]] * 8}, "outside the codec's table"),
        ({"codes": [[1] * 8]}, r"shape \[1, 8\]; it must be \[8, frames\]"),
        ({"codes": [[0.5]] * 8}, "codes must be whole numbers"),
        ({"codes": [[1]] * 8, "tags": "a"}, "Give one or the other"),
    ],
)
def test_bad_requests_are_refused(client, asked, message):
    with pytest.raises(InvalidRequest, match=message):
        client.music("music", **asked)


@pytest.mark.parametrize("name", ["song.wav", "song.FLAC"])
def test_the_command_writes_the_song(client, server, tmp_path, name):
    lyrics, song = tmp_path / "lyrics.txt", tmp_path / name
    lyrics.write_text(WORDS["lyrics"].replace("\n", " \n") + "\n", "utf-8-sig", newline="\r\n")
    command = ["music", "music", "--lyrics", lyrics, "-o", song, "--address", server.address]
    flags = ["--tags", WORDS["tags"], "--top-k", 1, "--seed", 4]
    said = json.loads(slipway(*command, *flags, "--seconds", 1.92, "--json").stdout)
    assert said == {"file": str(song), "seconds": 2, "seed": 4, "finish_reason": "length"}
    assert "the limit is 8,192 together" in refusal(*command, "--seconds", 700)
    audio, rate = soundfile.read(song)
    wanted = client.music("music", **GREEDY, seed=4).audio
    assert rate == 48_000 and np.abs(audio.T - wanted.clip(-1, 1)).max() < 1e-6
    assert {*tmp_path.iterdir()} == {lyrics, song}


def test_the_gate_holds_each_part_to_its_limit():
    def error(kind, found, wanted):
        return music.compare([{"trace": found, "audio": None}], [{kind: wanted}], 0).errors.max()

    latents, logits = EXPECTED["codec_latents"], EXPECTED["guided_logits"]
    assert (
        error("latents", latents * 1.019, latents)
        < music.LIMIT
        < error("latents", latents * 1.021, latents)
    )
    assert (
        error("logits", logits + 5, logits)
        < 1e-6
        < music.LIMIT
        < error("logits", logits * 2, logits)
    )


def test_sharded_parts_build_with_their_own_storage(build, tmp_path):
    shutil.copytree(CHECKPOINT / GENERATOR, generator := tmp_path / "generator")
    tensors = {
        k: v.to(torch.bfloat16) for k, v in load_file(generator / "model.safetensors").items()
    }
    (generator / "model.safetensors").unlink()
    shards = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for shard in {*shards.values()}:
        save_file({k: v for k, v in tensors.items() if shards[k] == shard}, generator / shard)
    (generator / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    parts = {"generator": generator, "codec": CHECKPOINT / CODEC, "tokenizer": CHECKPOINT}
    flags = [
        *(f"--part={role}={folder}" for role, folder in parts.items()),
        "--repo",
        tmp_path / "models",
    ]
    build(
        *flags, "--weights", "native", "--codec-weights", "f16", "--memory-saver", "--codec-mb", 900
    )
    folder = tmp_path / "models" / "music" / "1"
    graphs = Manifest.read(folder).deployment.graphs
    stored = {role: Weights(folder / file).precision for role, file in graphs.items()}
    assert stored == {"generator": "bf16", "tables": "bf16", "estimator": "f16", "sound": "f32"}
    with launcher.serve(tmp_path / "models") as server, Client(server.address) as client:
        assert not gate.run(
            client, "music", "music", gate.read(folder / gate.FILE_NAME), 0.01
        ).failure
    (generator / shard).unlink()
    with pytest.raises(SlipwayError, match=f"has no {shard}"):
        build(*flags)


def test_a_part_that_fails_the_gate_alone_gets_wider_weights(build, tmp_path):
    build(CHECKPOINT, "--name", "song", "--repo", tmp_path, "--tolerance", 1e-5)
    tried = Manifest.read(tmp_path / "song" / "1").candidates
    assert tried[0].detail == "(generator q8_0, codec bf16)" and tried[0].lost_because
    assert tried[-1].detail == "(generator f32, codec f32)" and not tried[-1].lost_because


@pytest.mark.parametrize(
    ("part", "config", "flags", "message"),
    [
        (GENERATOR, {}, ["--generator-mb", 20], r"generator_mb is 20; with q8_0 .* needs \d+"),
        (GENERATOR, {}, ["--codec-mb", 20, "--weights", "f32"], r"codec_mb is 20; with f32 .* \d+"),
        (GENERATOR, {}, ["--weights", "q4"], "weights is 'q4'; it must be 'native', "),
        (GENERATOR, {}, ["--weights", "f16", "--precision", "f16"], "one or the other"),
        (GENERATOR, {}, ["--cache-mb", 9], "cache_mb is set, and it does not apply to the music"),
        (GENERATOR, {"decoder_flavor": "x", "flavor_dimensions": {}}, [], "flavours are llama-3B"),
        (GENERATOR, {"text_vocab_size": 300}, [], re.escape("[258, 32], and config.json makes")),
        (CODEC, {"causal": False}, [], "will not do, at causal"),
        (CODEC, {"num_layers": 1}, [], "10 weights that the HeartMuLa adapter does not use"),
        (CODEC, {"num_quantizers": 4}, [], "do not belong together"),
        (CODEC, {"model_type": "other"}, [], "no folders with HeartMuLa's codec"),
    ],
)
def test_builds_that_cannot_work_are_refused(build, tmp_path, part, config, flags, message):
    with pytest.raises(SlipwayError, match=message):
        build(songs.changed(tmp_path / "source", part, **config), "--repo", tmp_path / "m", *flags)
