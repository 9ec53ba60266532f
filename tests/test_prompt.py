"""Our GLiNER2 prompt against the `gliner2` package's, with no model."""

import pytest
import transformers
from gliner2 import Schema
from gliner2.processing.word_splitter import WhitespaceTokenSplitter
from gliner2.processor import SchemaTransformer
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import checkpoints
from slipway import InvalidRequest, schema
from slipway.wire import MAX_TEXT_BYTES, Request
from slipway_backend.decide.prompt import Markers, PromptReader
from slipway_backend.decide.words import WordSplitter
from slipway_backend.text.tokenizing import Tokenizer, TokenizerSettings
from slipway_build.text.gliner import MARKER_NAMES

PIECES = [
    *"aZ9_-.@%+!?:(),'/ \t\n\x00\u00a0\u200c\u200d\u0301\u0345İıſKßΣéﬁ船，",
    *(
        "http://",
        "HTTPS://",
        "www.",
        "a@b.co",
        "@x",
        ".org",
        "--",
        "word",
        " the ",
        "हिन्दी",
        "👩‍👩‍👧",
    ),
]
characters = st.characters(codec="utf-8")
strings = st.lists(st.sampled_from(PIECES) | characters, max_size=12).map("".join)
names = strings.filter(str.strip)
marked = st.sampled_from(["[L]", "[P]", " [SEP_TEXT] ", "[SEP]"])
texts = st.lists(strings | marked, max_size=5).map("".join)
split = WordSplitter()


@st.composite
def task(draw):
    labels = draw(st.lists(names, min_size=1, max_size=4, unique=True))
    some_label = st.sampled_from([*labels, "absent"])
    optional = {
        "prompt": strings,
        "label_descriptions": st.dictionaries(some_label, strings, max_size=3),
        "examples": st.lists(st.tuples(strings, some_label), max_size=2),
    }
    return draw(st.fixed_dictionaries({"labels": st.just(labels)}, optional=optional))


class Builders:
    def __init__(self, tokenizer, max_tokens=5000):
        self.theirs = SchemaTransformer(tokenizer=tokenizer)
        self.ids = {role: tokenizer.convert_tokens_to_ids(n) for role, n in MARKER_NAMES.items()}
        limits = TokenizerSettings(
            max_tokens=max_tokens, truncation_side="right", token_types=False, special_ids=[]
        )
        plain = Tokenizer(tokenizer.backend_tokenizer.to_str().encode(), limits)
        self._ours = PromptReader(plain, Markers(**self.ids), None)

    def ours(self, text, tasks, **options):
        # By way of the wire, as the server gets them.
        questions = schema.parse(schema.from_json(schema.to_json(schema.parse(tasks))))
        return self._ours.items(Request({}, options), [text], questions)[0]


@pytest.fixture(scope="module", params=["tiny", pytest.param("published", marks=pytest.mark.hub)])
def builders(request):
    if request.param == "tiny":
        return Builders(checkpoints.unigram())
    return Builders(transformers.AutoTokenizer.from_pretrained(checkpoints.PUBLISHED_DEBERTA))


@settings(max_examples=1000)
@given(texts)
@example("é.abc@x.com éa.b@x.com a@b.cd.1@e.fg www.a@b.co x.www.a@b.co a__b a-_b a--b _-_")
def test_words_are_the_packages(text):
    assert list(split(text)) == [word for word, _, _ in WhitespaceTokenSplitter()(text)]


@pytest.mark.parametrize("unit", [".", "a.", "a_", "a@", "a-"])
def test_the_longest_text_of_near_addresses_is_split(unit):
    """A search that starts again at each word would take hours on these."""
    text = unit * (MAX_TEXT_BYTES // 2) + "@"
    assert "".join(split(text)) == text


@settings(max_examples=300)
@given(text=texts, tasks=st.dictionaries(names, task(), min_size=1, max_size=3))
def test_ids_and_markers_are_the_packages(builders, text, tasks):
    try:
        ours = builders.ours(text, tasks)
    except InvalidRequest as error:
        assume("collides" not in str(error))
        raise
    asked = Schema()
    for name, options in tasks.items():
        asked.classification(name, **options)
    theirs = builders.theirs.transform_record(text, asked)
    assert ours.token_ids == theirs.input_ids
    assert list(ours.markers) == [
        at for _, *places in theirs.schema_special_positions for at in places
    ]


def test_spelled_markers_stay_text(builders):
    spelled = " ".join(MARKER_NAMES.values())
    labels = [*MARKER_NAMES.values(), f"a {spelled}"]
    options = {"prompt": spelled, "label_descriptions": {"[L]": spelled}}
    tasks = {spelled: {"labels": labels, "examples": [(spelled, "[P]")], **options}}
    item = builders.ours(f"{spelled} www.{spelled}", tasks)
    counts = {role: item.token_ids.count(marker) for role, marker in builders.ids.items()}
    assert counts == dict.fromkeys(counts, 1) | {"label": len(labels), "between_tasks": 0}
    assert [item.token_ids[at] for at in item.markers] == [builders.ids["label"]] * len(labels)


def test_labels_count_and_truncation_cuts_only_the_text():
    tasks, text = {"a": ["word", "a"]}, "word " * 30 + "x" * 50
    whole = Builders(checkpoints.unigram()).ours(text, tasks)
    short = Builders(checkpoints.unigram(), max_tokens=60)
    with pytest.raises(InvalidRequest, match=r"texts\[0\] has 94 tokens with the 11 of the tasks"):
        short.ours(text, tasks)
    cut = short.ours(text, tasks, truncate=True)
    assert (cut.token_ids, cut.markers) == (whole.token_ids[:60], whole.markers)
    with pytest.raises(InvalidRequest, match="tasks take 60 tokens; the limit is 60"):
        short.ours("", {"a": ["word", "word " * 50]}, truncate=True)
