"""Input files as people save them, with no server."""

import csv
import io
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import QUICK
from slipway import SlipwayError
from slipway_backend.manifest import Manifest
from slipway_build import inputs, tasks
from slipway_build.recipe import Recipe
from slipway_build.tables import MAX_ROW_CHARACTERS

CLEAN = [("007", 'Café, "nice"'), ("8", "two\nlines; here")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")

    def save(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return save


def outcomes(file, *columns):
    """Each row's id and text, or its fault."""
    found = []
    for row in inputs.read_rows(file, columns):
        try:
            found.append((row.id("id"), row.text(*columns)))
        except inputs.BadRow as error:
            found.append(str(error).removeprefix(f"{file} "))
    return found


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", 'id,text\n007,"Café, ""nice"""\n8,"two\nlines; here"\n'),
        ("excel.CSV", '\ufeffID;Text\r\n007;"Café, ""nice"""\r\n;\r\n\r\n8;"two\r\nlines; here"'),
        (
            "titled.csv",
            'sep=,\nExport,,\n\n,id,text\n0,007,"Café, ""nice"""\n1,8,"two\nlines; here",',
        ),
        ("typed.csv", 'id, text , note\n007, "Café, ""nice"""\n8, "two\nlines; here", ok\n'),
        ("joined.csv", 'id|text\n007|Café, "nice"\n\ufeffid|text\n8|"two\nlines; here"'),
        ("mac.tsv", 'text\tid\rCafé, "nice"\t007\r"two\rlines; here"\t8'),
        (
            "rows.JSONL",
            '\ufeff{"id": "007", "Text": "Caf\\u00e9, \\"nice\\""}\r\n  \n'
            '{"ID": "8", "text": "two\\nlines; here", "TEXT": 1, "score": NaN}',
        ),
    ],
    ids=lambda value: value[:10],
)
def test_a_file_as_saved_gives_the_clean_rows(saved, name, content):
    assert outcomes(saved(name, content)) == CLEAN
    assert outcomes(saved("unnamed", content), "text") == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        ("windows.txt", '\ufeff"a", b\r\n\r\ntext \r\n', ['"a", b', "text "]),
        ("single.csv", 'text\na, b\n"c; ""d"""\ntext', ["a, b", 'c; "d"', "text"]),
        ("strings.jsonl", '"a"\n""', ["a", ""]),
        ("raw.tsv", 'n\ttext\n1\t"a" b\n2\t"c\n3\t"e', ['"a" b', '"c', '"e']),
        ("empty.csv", "\n", []),
    ],
    ids=lambda value: str(value)[:10],
)
def test_texts_are_kept_as_written(saved, name, content, wanted):
    assert outcomes(saved(name, content)) == [(None, text) for text in wanted]


@given(
    st.lists(st.text(' ,;|"\nxé').map("x{}".format), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(saved, texts, delimiter, quoting):
    rows = [(str(place), text) for place, text in enumerate(texts)]
    writer = csv.writer(written := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([("id", "text"), *rows])
    assert outcomes(saved("written.csv", written.getvalue())) == rows


def test_tabbed_lines_that_are_one_row_or_two_are_not_guessed_at(saved):
    doubt, rest = outcomes(saved("doubt.tsv", 'id\ttext\n1\t"a\n2\tb"'))
    assert doubt.startswith("line 2 opens a quote that a later line closes")
    assert rest == ("2", 'b"')


LONG = b"x" * (MAX_ROW_CHARACTERS + 9)


@pytest.mark.parametrize(
    ("suffix", "row", "fault"),
    [
        ("txt", b"caf\xe9", "is not valid UTF-8"),
        ("txt", LONG, "is over 4,194,304 characters"),
        ("csv", b"1,caf\xe9", "is not valid UTF-8"),
        ("csv", b"\xe9,text", "is not valid UTF-8"),
        ("csv", b"1," + LONG, "is over 4,194,304 characters"),
        ("csv", b'1,"open', "has a quote that is not closed"),
        ("csv", b'1,"a" b', "has a quote that is not closed, or text after one"),
        ("csv", b"1,a, b", "has 3 cells, and the header has 2"),
        ("csv", b"1, ", "has nothing under 'text'"),
        ("csv", b"1", "has nothing under 'text'"),
        ("jsonl", b'{"text', "is not JSON: Unterminated string starting at column 2"),
        ("jsonl", b'{"body": "a"}', "has no key 'text'; it has 'body'"),
        ("jsonl", b'{"text": null}', "has nothing under 'text'"),
        ("jsonl", b'{"text": 1}', "has 1 under 'text'; it must be a string"),
        ("jsonl", b'{"text": "a", "text": "b"}', "repeats the name 'text'"),
        ("jsonl", b'{"Text": "a", "TEXT": "b"}', "has both 'Text' and 'TEXT'"),
        ("jsonl", b'"\\ud800"', "is not valid UTF-8"),
        ("jsonl", b"[" * 100_000, "nests over 32 levels deep"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_a_bad_row_is_named_and_costs_no_other(saved, suffix, row, fault):
    first, good = {"txt": (b"", b"a"), "csv": (b"id,text", b",a"), "jsonl": (b"", b'"a"')}[suffix]
    before, bad, *after = outcomes(saved(f"a.{suffix}", b"\n".join([first, good, row, good, good])))
    assert [before, *after] == [(None, "a")] * 3
    assert bad.startswith(f"line 3 {fault}")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("wide.txt", "你好\n".encode("utf-16"), "is UTF-16"),
        ("unmarked.csv", "text".encode("utf-16-le"), "is UTF-16"),
        ("book.xlsx", b"PK", r"\.xlsx files are not read"),
        ("other.csv", "id,kind\n1,text\n2,a", "column 'text'; line 1 has 'id', 'kind'. Pass --col"),
        ("broken.csv", 'id;body\n1;"a\nb\nc\nd"', r"'text'; line 1 has 'id', 'body'\. Pass"),
        ("titled.csv", "Export\nid,body\n1,a", "line 1 has 'Export'; line 2 has 'id', 'body'"),
        ("single.csv", "body\na, b\nc, d", "line 1 has 'body'"),
        ("twice.csv", "Text,TEXT\na,b", "has 2 columns named 'text'"),
        ("other.jsonl", '{"body": "a"}\n' * 200, "no key 'text'; line 100 has 'body'. Pass --col"),
        ("pretty.jsonl", '{\n"text": "a"\n}', "line 1 is not JSON.* one whole object a line"),
        ("tangled.csv", "id,text\n" + 'a","b\n' * 5000, "So do many, so reading stopped"),
    ],
    ids=lambda value: str(value)[:10],
)
def test_a_bad_file_names_the_cause(saved, name, content, message):
    with pytest.raises(SlipwayError, match=message):
        outcomes(saved(name, content))


@given(
    st.sampled_from(["a.csv", "a.tsv", "a.jsonl", "a.txt"]),
    st.lists(
        st.sampled_from([b"text", b"id", b'{"text":', *map(bytes, zip(b',;\t"\n\r[}\0\xff'))])
    ),
)
def test_any_file_gives_rows_in_order_or_a_message(saved, name, pieces):
    file = saved(name, b"".join(pieces))
    try:
        lines = [row.line for row in inputs.read_rows(file)]
    except SlipwayError as error:
        assert name in str(error)
    else:
        assert lines == sorted(set(lines))
        assert len(outcomes(file)) == len(lines)


@pytest.mark.parametrize(
    ("task", "content", "wanted"),
    [
        ("embed", "id;Own\n1;a", ["a"]),
        ("generate", "own\na", ["a"]),
        ("rerank", "query,own\nq,a\nr,b\nq,c", [("q", ["a", "c"]), ("r", ["b"])]),
        ("decide", 'own,tasks\na,"{""t"": [""x""]}"\nb,', [("a", {"t": ["x"]}), ("b", None)]),
        ("music", "own,Tags\n,calm", [{"lyrics": "", "tags": "calm"}]),
    ],
    ids=lambda value: str(value)[:8],
)
def test_each_task_reads_samples_from_a_table(saved, task, content, wanted):
    assert tasks.get(task).read_samples(saved("samples.csv", content), "own") == wanted


def test_a_bad_sample_is_left_out_with_one_warning(saved, capsys):
    file, read = saved("some.csv", "id,text\n1,\n2,a"), tasks.get("embed").read_samples
    assert read(file) == read(file) == ["a"]
    assert capsys.readouterr().err == (
        f"Warning: {file} line 2 has nothing under 'text'. It is left out.\n"
    )
    with pytest.raises(SlipwayError, match=r"has no samples.*line 2 has nothing"):
        read(saved("none.csv", "id,text\n1,"))
    with pytest.raises(SlipwayError, match="over 2,000 samples"):
        read(saved("many.txt", "a\n" * 2001))


def test_a_column_needs_samples_of_text(saved):
    with pytest.raises(SlipwayError, match="so it needs samples"):
        Recipe.parse({"source": "a", "column": "body"}, "Options")
    for task in ("ocr", "tensor"):
        with pytest.raises(SlipwayError, match="--column"):
            tasks.get(task).read_samples(saved("a.npy", ""), "body")


def test_a_build_keeps_its_column(build, sources, saved, tmp_path):
    rows = "".join(f"{number};word {number}\n" for number in range(8))
    file = saved("built.csv", f"Title;Body\n{rows}")
    own = ["--samples", file, "--column", "body"]
    build(sources["embed"], "--repo", tmp_path, *QUICK, *own)
    assert Recipe.read(tmp_path / "embed.toml").column == "body"
    assert '"column": "body"' in Manifest.read(tmp_path / "embed/1").cache_key["options"]
    with pytest.raises(SlipwayError, match="column 'absent'; line 1 has 'Title', 'Body'"):
        build("--repo", tmp_path, "--name", "embed", "--column", "absent")


def test_samples_are_read_with_no_build_library(saved):
    check = (
        "import sys, pathlib; from slipway_build import tasks;"
        "assert [tasks.get(task) for task in tasks.CONTRACTS];"
        "assert tasks.get('embed').read_samples(pathlib.Path(sys.argv[1])) == ['a'];"
        "assert not {'torch', 'pydantic', 'tomlkit'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", check, saved("a.csv", "text\na")], check=True)
