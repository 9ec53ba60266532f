"""Whatever our parsers are given, they give a sound value or a short message."""

import json
from functools import reduce

import numpy as np
import pytest
import tomlkit
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slipway import (
    InvalidRequest,
    SlipwayError,
    bounded_json,
    completions,
    composing,
    sampling,
    schema,
    songs,
    wire,
)
from slipway.shapes import MAX_AXES, ShapeRange
from slipway.signature import Signature
from slipway_build.recipe import Recipe

REFUSED = object()
MANY = settings(max_examples=300)

WORDS = st.sampled_from(["", " ", "a", "b", "a b", "a:", "auto", "logits", "user", "gpu", "1x2"])
SCALARS = st.one_of(
    WORDS,
    st.booleans(),
    st.integers(-2, 3),
    st.sampled_from([0.5, 1 << 31, 1 << 64, -(10**400), "\0", "\ud800", "x" * 5000]),
    st.floats(),
    st.text(max_size=5),
)


def nested(leaves):
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
        max_leaves=6,
    )


def deep(levels):
    return reduce(lambda inner, _: [inner], range(levels - 1), [])


JSON = nested(SCALARS | st.none())
# What only a Python caller can pass. Hypothesis could not print the first two.
ODDITIES = [deep(100_000), 10**5000, np.arange(3), np.array(["a", "b"]), np.array(1), range(10**12)]
ODDITIES += [b"a", {1: 2}, {"a"}, object()]
PYTHON = JSON | st.integers(0, len(ODDITIES) - 1).map(ODDITIES.__getitem__)


def objects(keys, values):
    return st.dictionaries(st.sampled_from([*keys, "other"]), values, max_size=3)


def outcome(parse, *arguments, refusal=InvalidRequest):
    try:
        return parse(*arguments)
    except refusal as error:
        assert 10 < len(str(error).encode()) < 2000
        return REFUSED


def damaged(text):
    """With a few runs of it replaced."""
    pieces = st.sampled_from(["", "-", "0", "9" * 30, "null", "é", *'[]{}",.:=\\\n\0'])
    edits = st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 4), pieces), max_size=3)
    return edits.map(
        lambda cuts: reduce(lambda t, c: t[: c[0]] + c[2] + t[sum(c[:2]) :], cuts, text)
    )


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, list | dict) else 0


@MANY
@given(nested(st.text('[]{}"\\a')), st.integers(bounded_json.MAX_DEPTH - 3, bounded_json.MAX_DEPTH))
def test_json_is_refused_exactly_when_it_nests_too_deeply(value, levels):
    value = reduce(lambda inner, _: ["]", inner], range(levels), value)
    wanted = REFUSED if depth(value) > bounded_json.MAX_DEPTH else value
    assert outcome(bounded_json.loads, "It", json.dumps(value)) == wanted


@MANY
@given(st.binary() | damaged('{"a": [1, 2.5e3, "b\\n"], "b": {"a": null}}').map(str.encode))
@example(b"9" * 5000)
@example(b"[" * 60_000)
@example(b"[" * 40 + b'"\\' * 30_000)
def test_json_is_read_as_the_standard_library_reads_it(content):
    if (value := outcome(sampling.from_json, "options", content)) is not REFUSED:
        assert repr(value) == repr(json.loads(content))


@MANY
@given(objects(sampling.RULES, PYTHON) | PYTHON)
def test_sampling_that_the_client_passes_the_server_reads_alike(options):
    call = outcome(completions.generate, "model", "prompt", options, False)
    if call is not REFUSED:
        (sent,) = call.requests[0].inputs["sampling_parameters"]
        assert sampling.check(sampling.from_json("options", sent)) == sampling.check(options)


@MANY
@given(
    st.lists(st.fixed_dictionaries({"role": PYTHON | st.just("user"), "content": PYTHON})) | PYTHON
)
def test_messages(messages):
    if (checked := outcome(sampling.check_messages, messages)) is not REFUSED:
        assert json.loads(json.dumps(checked, ensure_ascii=False).encode()) == messages


@MANY
@given(objects([*composing.Composing.__annotations__, "trace"], PYTHON))
def test_music_options(options):
    if (call := outcome(songs.music, "model", options, False)) is not REFUSED:
        (sent,) = call.requests[0].inputs["options"]
        read = composing.DEFAULTS | composing.check(sampling.from_json("options", sent))
        assert 1 <= composing.frames(read["seconds"]) <= 45_001


TASK = st.builds(
    lambda labels, more: {"labels": labels, **more},
    st.lists(WORDS, min_size=1, max_size=3) | st.just(["a", "b"]),
    objects([*schema.TaskOptions.__annotations__, "cls_threshold"], PYTHON),
)


@MANY
@given(st.dictionaries(WORDS, TASK | PYTHON, max_size=2) | PYTHON)
def test_tasks_that_the_client_passes_the_server_reads_alike(tasks):
    if (questions := outcome(schema.parse, tasks)) is not REFUSED:
        assert schema.parse(schema.from_json(schema.to_json(questions))) == questions


@pytest.mark.parametrize("odd", range(len(ODDITIES)))
def test_no_odd_value_gets_past_an_option(odd):
    value = ODDITIES[odd]
    for key in sampling.RULES:
        assert outcome(sampling.check, {key: value}) is REFUSED
    for key in [*composing.Composing.__annotations__, "trace"]:
        assert outcome(composing.check, {key: value}) is REFUSED
    for key in ("multi_label", "threshold", "activation", "prompt", "examples"):
        assert outcome(schema.parse, {"t": {"labels": ["a"], key: value}}) is REFUSED
    assert outcome(sampling.check_messages, [{"role": value, "content": "a"}]) is REFUSED
    assert outcome(wire.check_options, "embed", {"truncate": value}) is REFUSED
    assert outcome(lambda: wire.check_counts(max_pages=value)) is REFUSED


@given(st.sampled_from(list(wire.CONTRACTS)), objects(["truncate", "prompt", "max_pages"], SCALARS))
def test_request_parameters(task, options):
    known = wire.CONTRACTS[task].options
    fit = known is None or all(type(value) is known.get(key) for key, value in options.items())
    assert (outcome(wire.check_options, task, options) is not REFUSED) == fit


@MANY
@given(damaged("1x3x32:4x3x64:8x3x512") | st.text("0129x:, X٣"))
@example("1x" * 100_000 + "1")
@example("9" * 10)
def test_shapes(text):
    if (span := outcome(ShapeRange.parse, text, refusal=ValueError)) is not REFUSED:
        assert ShapeRange.parse(str(span)) == span
        assert span.holds(span.opt)
        assert len(span.max) <= MAX_AXES
        assert max(span.max) <= np.iinfo(np.int32).max


SPECS = tuple(wire.TensorSpec(name, "INT64", (-1, -1)) for name in "ab")
SIGNATURE = Signature(
    SPECS,
    SPECS[:1],
    dict.fromkeys("ab", ShapeRange.parse("1x2:2x4:4x8")),
    True,
    ((("a", 1), ("b", 1)),),
    {"a": 9},
)


@st.composite
def with_one_value_changed(draw, value):
    if not isinstance(value, list | dict) or not value or not draw(st.integers(0, 5)):
        return draw(JSON)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    changed[key] = draw(with_one_value_changed(value[key]))
    return changed


@MANY
@given(with_one_value_changed(json.loads(SIGNATURE.to_json())).map(json.dumps))
@example("[" * 100_000)
def test_a_signature_that_is_read_can_check_arrays(text):
    assert Signature.from_json(SIGNATURE.to_json()) == SIGNATURE
    if (signature := outcome(Signature.from_json, text, refusal=SlipwayError)) is not REFUSED:
        for shape in ((1, 2), (9,)):
            try:
                signature.check(dict.fromkeys("ab", np.ones(shape, np.int64)))
            except InvalidRequest as error:
                assert str(error).startswith(("Input", "Axis", "Unknown input"))
        assert all(map(signature.describe, signature.outputs))


RECIPE = """format_version = 1
source = "./a"  # mine
samples = "./b.csv"
tolerance = 0.01
streams = 2
[shapes]
x = "1x2:2x2:4x2"
"""
TOML_VALUES = nested(SCALARS.filter(lambda value: value != "\ud800"))


@MANY
@given(
    damaged(RECIPE)
    | objects(Recipe.model_fields, TOML_VALUES).map(lambda f: tomlkit.dumps({"source": "a", **f}))
)
@example("a = " + "[" * 30_000)
@example("a = " + ("{" + "a." * 50 + "a = ") * 50 + "1" + "}" * 50)
@example("format_version = 0x" + "f" * 9000)
@example('source = "./a\\u0000"')
@example("#" * (1 << 20))
def test_a_recipe_that_is_read_is_written_back_the_same(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "fuzzed.toml").write_text(text, "utf-8")
    if (recipe := outcome(Recipe.read, file, refusal=SlipwayError)) is not REFUSED:
        assert "\0" not in f"{recipe.source}{recipe.samples}"
        assert all(value < 1 << 31 for _, value in recipe if isinstance(value, int))
        file.write_text(recipe.render(over=file), "utf-8")
        assert Recipe.read(file) == recipe
