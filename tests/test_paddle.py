"""Paddle sources: finding them, their shape ranges, the engine, and conversion to ONNX."""

import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import paddle_models
from slipway import SlipwayError
from slipway.shapes import ShapeRange
from slipway.wire import TensorSpec
from slipway_backend import engines
from slipway_backend.cores import Threads
from slipway_backend.engines import paddle as engine
from slipway_build.digests import digest
from slipway_build.paddle import conversion, converter, folder, hpi, store

THREADS = Threads(cores=2, streams=2, per_stream=1)
CONVERTIBLE = ["conv", "old", "pair", "scalar", "upsampling", "norms"]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 3794\n"


@pytest.fixture
def save(tmp_path):
    return lambda *kind, **seed: paddle_models.save(tmp_path / "modèle 模型", *kind, **seed)


@pytest.fixture
def cache():
    return Path(os.environ["SLIPWAY_CACHE"])


def check(runner, saved, tolerance=1e-5):
    for inputs, expected in saved.cases:
        for got, wanted in zip(runner.run(inputs).values(), expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=tolerance)
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)


def snapshot(root):
    paths = [root, *root.rglob("*")]
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in paths}


def convert(saved, cache):
    return conversion.to_onnx(folder.find(saved.folder), cache)


def load_onnx(graph):
    return engines.get("onnxruntime").load(graph, "f32", THREADS, None)


class TestFind:
    def test_prefers_json_and_the_usual_prefix(self, save):
        old, new = save("old"), save("conv")
        (new.folder / "config.json").write_text("{}")
        (new.folder / "._inference.pdmodel").write_bytes(b"\0\5\26\7")
        shutil.copy(new.program, new.folder / "best.json")
        names = [file.name for file in folder.find(new.folder).files]
        assert names == ["inference.json", "inference.pdiparams", "inference.yml"]
        assert folder.find(old.program).program == old.program

    def test_takes_any_prefix_but_does_not_guess_between_two(self, save):
        root = save("pair").folder
        for file in list(root.iterdir()):
            file.rename(root / f"net.v1{file.suffix}")
        assert folder.find(root).files == [root / "net.v1.json", root / "net.v1.pdiparams"]
        shutil.copy(root / "net.v1.json", root / "other.json")
        with pytest.raises(SlipwayError, match=r"several .*: net.v1.json, other.json"):
            folder.find(root)

    def test_a_program_without_parameters_needs_no_weights(self, save):
        saved = save("scalar")
        assert folder.find(saved.folder).files == [saved.program]

    def test_other_models_are_not_paddles(self, tmp_path):
        for name in ("config.json", "model.safetensors", "model_state.pdparams"):
            (tmp_path / name).write_text("{}")
        for path in (tmp_path, tmp_path / "config.json", tmp_path / "absent.json"):
            assert folder.find(path) is None

    def test_training_checkpoint(self, tmp_path):
        (tmp_path / "best.pdparams").touch()
        with pytest.raises(SlipwayError, match="training checkpoint"):
            folder.find(tmp_path)

    @pytest.mark.parametrize("kind", ["conv", "old"])
    @pytest.mark.parametrize(
        ("part", "damage", "message"),
        [
            ("weights", Path.unlink, "pdiparams is missing"),
            ("program", Path.unlink, "holds only weights"),
            ("weights", lambda file: file.write_text(LFS_POINTER), "git lfs pull"),
            ("program", lambda file: file.write_text(LFS_POINTER), "git lfs pull"),
            ("program", lambda file: os.truncate(file, 0), "is truncated, corrupt"),
            ("program", lambda file: os.truncate(file, 4000), "is truncated, corrupt"),
        ],
    )
    def test_half_a_model(self, save, kind, part, damage, message):
        saved = save(kind)
        damage(getattr(folder.find(saved.folder), part))
        with pytest.raises(SlipwayError, match=message):
            folder.find(saved.folder)

    @pytest.mark.parametrize("kind", ["pair", "old"])
    def test_weights_cut_at_any_length(self, save, kind):
        saved = save(kind)
        weights = saved.program.with_suffix(".pdiparams")
        for length in reversed(range(0, weights.stat().st_size, 1 if kind == "pair" else 37)):
            os.truncate(weights, length)
            with pytest.raises(SlipwayError, match="pdiparams is truncated"):
                folder.find(saved.folder)

    def test_another_models_weights(self, save):
        saved = save("unconvertible")
        weights = saved.program.with_suffix(".pdiparams")
        # The file holds a bias of 4 floats behind a header of 24 bytes, then a matrix.
        weights.write_bytes(weights.read_bytes()[:40] * 2)
        with pytest.raises(SlipwayError, match=r"another model's: it has 4 values .* needs 16"):
            folder.find(saved.folder)


class TestShapeRanges:
    @pytest.fixture
    def read(self, tmp_path):
        def ranges(text, encoding="utf-8"):
            (tmp_path / "inference.yml").write_text(text, encoding)
            return hpi.shape_ranges(tmp_path / "inference.yml")

        return ranges

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_aliases(self, read, encoding):
        ranges = read(f"# 模型\n{paddle_models.SETTINGS}".replace("\n", "\r\n"), encoding)
        assert ranges == {"x": ShapeRange((1, 3, 8, 8), (2, 3, 16, 16), (4, 3, 32, 48))}

    def test_tensorrt_wins_for_each_input(self, read):
        ranges = read("""
            Hpi:
              backend_configs:
                tensorrt: {dynamic_shapes: {a: [[1], [2], [9]]}}
                paddle_infer: {trt_dynamic_shapes: {a: [[1], [1], [1]], b: [[2], [3], [4]]}}
        """)
        assert {name: str(found) for name, found in ranges.items()} == {"a": "1:2:9", "b": "2:3:4"}

    @pytest.mark.parametrize("text", ["", "Global: {}", "Hpi:", "Hpi: {backend_configs: null}"])
    def test_none(self, read, text):
        assert read(text) == {}

    @pytest.mark.parametrize(
        ("shapes", "message"),
        [
            ("[[1], [2]]", r"dynamic_shapes.x of .* 2 shapes"),
            ("[[1], [2, 2], [3]]", "differ in rank"),
            ("[[1, 4], [1, 2], [1, 8]]", r"axis 1 \(4, 2, 8\)"),
            ("[[1], [2], [-1]]", "is -1: .* greater than 0"),
            ("[[1], [2]", "not plain YAML"),
            ("!!python/object/apply:os.getpid []", "not plain YAML"),
        ],
    )
    def test_errors(self, read, shapes, message):
        with pytest.raises(SlipwayError, match=message):
            read("Hpi: {backend_configs: {tensorrt: {dynamic_shapes: {x: " + shapes + "}}}}")


class TestEngine:
    @pytest.mark.parametrize("kind", CONVERTIBLE)
    def test_gives_eager_answers(self, save, kind):
        saved = save(kind)
        before = snapshot(saved.folder)
        check(engine.load_reference(saved.program, THREADS), saved)
        check(engine.load(saved.program, "f32", THREADS, None), saved)
        assert snapshot(saved.folder) == before

    @pytest.mark.skipif("bf16" not in engine.precisions(None), reason="the CPU has no bf16")
    def test_bf16_is_close_but_not_fp32(self, save):
        saved = save()
        runner = engine.load(saved.program, "bf16", THREADS, None)
        check(runner, saved, 0.05)
        with pytest.raises(AssertionError):
            check(runner, saved)

    @pytest.mark.parametrize(
        ("kind", "specs"),
        [
            ("old", [("x", "FP32", (-1, 3, -1, -1))]),
            ("pair", [("ids", "INT64", (-1, -1)), ("features", "FP32", (-1, 4))]),
            ("scalar", [("x", "FP32", (-1, 4)), ("gain", "FP32", ()), ("keep", "BOOL", (-1, 4))]),
        ],
    )
    def test_input_specs(self, save, kind, specs):
        runner = engine.load_reference(save(kind).program, THREADS)
        assert runner.input_specs() == [TensorSpec(*spec) for spec in specs]

    def test_takes_arrays_as_triton_gives_them(self, save):
        saved = save("scalar")
        inputs, expected = saved.cases[1]
        given = {name: np.asfortranarray(array) for name, array in inputs.items()}
        for array in given.values():
            array.flags.writeable = False
        assert given["gain"].shape == (1,)
        runner = engine.load(saved.program, "f32", THREADS, None)
        scaled, scalar = runner.run({**given, "undeclared": np.zeros(1)}).values()
        np.testing.assert_allclose(scaled, expected[0], atol=1e-6)
        assert scalar.shape == ()

    def test_callers_keep_their_own_answers(self, save):
        saved = save()
        runner = engine.load(saved.program, "f32", THREADS, None)
        cases = saved.cases * 10
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(runner.run, [inputs for inputs, _ in cases]))
        for answer, (_, expected) in zip(answers, cases, strict=True):
            np.testing.assert_allclose(*answer.values(), *expected, atol=1e-5)

    @pytest.mark.parametrize("kind", ["conv", "old"])
    def test_a_bad_input_fails_briefly_and_keeps_onednn(self, save, kind):
        saved = save(kind)
        runner = engine.load(saved.program, "f32", THREADS, None)
        with pytest.raises(SlipwayError, match="input's channels is 7") as failure:
            runner.run({"x": np.ones((1, 7, 8, 8), np.float32)})
        assert not any(noise in str(failure.value) for noise in ("\n", ".cc:", "Hint"))
        check(runner, saved)
        assert runner.mode == "onednn"

    def test_refuses_weights_that_paddle_would_take(self, save):
        saved = save()
        weights = saved.program.with_suffix(".pdiparams")
        os.truncate(weights, weights.stat().st_size - 4)
        with pytest.raises(SlipwayError, match="truncated"):
            engine.load(saved.program, "f32", THREADS, None)

    def test_leaves_the_process_and_the_home_folder_as_they_were(self, save, tmp_path):
        script = """if True:
            import os, pathlib, signal, sys
            from slipway_backend.cores import Threads
            from slipway_backend.engines import paddle
            signal.signal(signal.SIGTERM, lambda *_: print("handled"))
            before = dict(os.environ)
            paddle.load(pathlib.Path(sys.argv[1]), "f32", Threads(1, 1, 1), None)
            assert os.environ == before
            signal.raise_signal(signal.SIGTERM)
        """
        (home := tmp_path / "home").mkdir()
        command = [sys.executable, "-c", script, save("norms").program]
        done = subprocess.run(command, env={**os.environ, "HOME": home}, capture_output=True)
        assert (done.stdout, done.stderr, list(home.iterdir())) == (b"handled\n", b"", [])


class TestConversion:
    @pytest.fixture
    def fake_converter(self, tmp_path, monkeypatch):
        """Stands in for paddle2onnx, with this body for `export`."""

        def use(body):
            with zipfile.ZipFile(tmp_path / "fake.whl", "w") as wheel:
                wheel.writestr("paddle2onnx/utils.py", "get_all_supported_operators_pir = list")
                source = f"from . import utils\ndef export(*arguments, **options): {body}"
                wheel.writestr("paddle2onnx/__init__.py", source)
            monkeypatch.setenv(converter.WHEEL_VARIABLE, str(tmp_path / "fake.whl"))

        return use

    @pytest.mark.parametrize("kind", CONVERTIBLE)
    def test_gives_the_same_names_and_answers(self, save, cache, kind):
        saved = save(kind)
        before = snapshot(saved.folder)
        runner = load_onnx(convert(saved, cache))
        assert snapshot(saved.folder) == before
        check(runner, saved)
        inputs, _ = saved.cases[0]
        reference = engine.load_reference(saved.program, THREADS)
        assert list(runner.run(inputs)) == list(reference.run(inputs))

    @pytest.mark.parametrize("has_pip", [True, False])
    def test_a_first_use_changes_no_environment(self, save, tmp_path, monkeypatch, has_pip):
        if not has_pip:
            monkeypatch.setattr(converter, "_has_pip", lambda: False)

        def installed():
            return {
                (found.name, found.version, found.read_text("RECORD"))
                for found in metadata.distributions()
            }

        elsewhere = tmp_path / "elsewhere"
        for module in ("paddle2onnx", "pip"):
            (elsewhere / module).mkdir(parents=True)
            (elsewhere / module / "__init__.py").write_text("raise SystemExit('redirected')")
        saved = save()
        for name in ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PYTHONPATH", "PYTHONUSERBASE"):
            monkeypatch.setenv(name, str(elsewhere))
        monkeypatch.setenv("PIP_USER", "1")
        before = installed(), snapshot(elsewhere)
        with ThreadPoolExecutor(2) as pool:
            graphs = set(pool.map(convert, [saved] * 2, [tmp_path / "cache"] * 2))
        check(load_onnx(*graphs), saved)
        assert (installed(), snapshot(elsewhere)) == before

    def test_new_weights_of_the_same_size_and_time_convert_anew(self, save, cache):
        first = save()
        graph = convert(first, cache)
        made = graph.stat().st_mtime_ns
        assert convert(first, cache).stat().st_mtime_ns == made
        weights = first.program.with_suffix(".pdiparams")
        old, program = weights.stat(), digest(first.program)
        second = save(seed=1)
        os.utime(weights, ns=(old.st_atime_ns, old.st_mtime_ns))
        assert (weights.stat().st_size, digest(first.program)) == (old.st_size, program)
        check(load_onnx(convert(second, cache)), second)

    def test_a_damaged_entry_is_redone(self, save, cache):
        saved = save()
        os.truncate(convert(saved, cache), 100)
        check(load_onnx(convert(saved, cache)), saved)

    def test_a_failure_has_the_converters_words_and_the_operator(self, save, cache):
        with pytest.raises(SlipwayError, match=r"support for lgamma\..*unsupported operators"):
            convert(save("unconvertible"), cache)
        assert not list(cache.glob("paddle/onnx/.*"))

    @pytest.mark.parametrize(
        ("body", "message"),
        [
            ("print('No luck.')", "wrote no model.*No luck"),
            ("import os, sys; os.system(f'{sys.executable} -m pip -V')", "may not run pip"),
            ("import subprocess; subprocess.run(['pip', '-V'])", "may not run pip"),
            ("import pip", "may not run pip"),
        ],
    )
    def test_a_converter_that_misbehaves(self, save, tmp_path, fake_converter, body, message):
        fake_converter(body)
        with pytest.raises(SlipwayError, match=message):
            convert(save(), tmp_path / "cache")

    def test_offline_says_what_to_do(self, save, tmp_path, monkeypatch):
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_NO_INDEX", "1")
        monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
        with pytest.raises(SlipwayError, match=f"No matching .*{converter.WHEEL_VARIABLE}"):
            convert(save(), tmp_path / "cache")


def test_the_store_keeps_the_most_recently_used_and_drops_unfinished_work(tmp_path):
    made = []

    def make(entry):
        assert not any(entry.iterdir())
        made.append(entry)

    (tmp_path / ".unfinished").mkdir()
    (tmp_path / ".unfinished" / "half").touch()
    for long_ago, key in enumerate("ab"):
        os.utime(store.fetch(tmp_path, key, make, keep=2), (long_ago, long_ago))
    for key in "ac":
        store.fetch(tmp_path, key, make, keep=2)
    assert (sorted(entry.name for entry in tmp_path.iterdir()), len(made)) == (["a", "c"], 3)
