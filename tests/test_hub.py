"""Real published models."""

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer

import plmforge
from plmforge import InputError
from plmforge.jobs.demo import docstring_rows
from plmforge.recipes.base_models import ENGLISH, ENGLISH_FOR, MULTILINGUAL, choose_base_model
from tests.helpers import assert_states_match, reference_inputs
from tests.test_tasks import our_outputs, their_outputs

pytestmark = pytest.mark.hub

TEXTS = [
    "Hi",
    "My card hasn't arrived, and it's been 12 days!",
    "Où est ma carte ? 我的卡在哪里 🙂",
    "The committee met on Tuesday to discuss the budget for the coming year. " * 12 + "It passed.",
]
LARGE_MODELS = [
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "albert/albert-base-v2",
    MULTILINGUAL,
]


@pytest.mark.parametrize(
    "name", [ENGLISH, *(pytest.param(name, marks=pytest.mark.large) for name in LARGE_MODELS)]
)
def test_real_models_match_transformers(name):
    # In fp64, because on the long pair transformers' own fp32 RoBERTa is off by 2e-4.
    reference = transformers.AutoModel.from_pretrained(name).double()
    texts = TEXTS[:3] if name == MULTILINGUAL else TEXTS  # Its window is 128 tokens.
    assert_states_match(name, reference, [(text,) for text in texts])
    assert_states_match(name, reference, list(zip(texts, reversed(texts), strict=True)))


@pytest.mark.large
def test_modernbert_matches_transformers():
    name = "answerdotai/ModernBERT-base"
    reference = transformers.AutoModel.from_pretrained(name)
    assert_states_match(name, reference, [(text,) for text in TEXTS[:3]])
    assert_states_match(name, reference, [(TEXTS[1], TEXTS[2]), (TEXTS[0], TEXTS[1])])
    # On the long, repetitive text, transformers in fp32 is itself 1e-3 from its result in fp64.
    inputs = reference_inputs(name, [(TEXTS[3],)])
    theirs = reference(**inputs).last_hidden_state[0].detach().numpy()
    exact = reference.double()(**inputs).last_hidden_state[0].detach().numpy()
    [ours] = plmforge.load(name).embed([TEXTS[3]], pooling="none")
    assert np.abs(ours - exact).max() < 5 * np.abs(theirs - exact).max()


def test_sentence_vectors_match():
    expected = SentenceTransformer(ENGLISH, device="cpu").encode(TEXTS)
    np.testing.assert_allclose(plmforge.load(f"{ENGLISH}@main").embed(TEXTS), expected, atol=1e-5)


def test_int8_vectors_of_a_published_encoder_stay_close():
    exact, rough = (plmforge.load(ENGLISH, precision=p).embed(TEXTS) for p in ("fp32", "int8"))
    assert 0.98 < (exact * rough).sum(1).min() < 1 - 1e-5


@pytest.mark.large
def test_a_published_classifier_matches():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = transformers.pipeline("text-classification", name, device="cpu")(TEXTS)
    for ours, theirs in zip(
        plmforge.load(name, precision="fp32").predict(TEXTS), expected, strict=True
    ):
        assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.large
def test_a_published_tagger_matches():
    name, text = "dslim/bert-base-NER", "Wolfgang Schmidhuber left the United Nations for Berlin."
    expected = transformers.pipeline("ner", name, aggregation_strategy="first", device="cpu")(text)
    [found] = plmforge.load(name, precision="fp32").predict([text])
    assert len(expected) == 3
    for ours, theirs in zip(found["entities"], expected, strict=True):
        assert (ours["start"], ours["end"], ours["label"]) == tuple(
            map(theirs.get, ("start", "end", "entity_group"))
        )
        assert ours["score"] == pytest.approx(theirs["score"], abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("rerank", ENGLISH_FOR["rerank"]),
        pytest.param("qa", ENGLISH_FOR["qa"], marks=pytest.mark.large),
        pytest.param("ner", "dslim/bert-base-NER", marks=pytest.mark.large),
    ],
)
def test_published_heads_match(kind, name):
    pairs = [("When did they meet?", TEXTS[3]), ("Où?", TEXTS[2])]
    np.testing.assert_allclose(
        our_outputs(name, pairs), their_outputs(name, kind, pairs), atol=2e-4
    )
    if kind == "qa":
        asked = "When did they meet?", "The committee met on Tuesday to discuss the budget."
        assert plmforge.load(name).predict([asked])[0]["answer"] == "Tuesday"


@pytest.mark.parametrize(
    "name", [None, *(pytest.param(name, marks=pytest.mark.large) for name in LARGE_MODELS[2:])]
)
def test_train_and_export(name):
    rows = docstring_rows()
    model = plmforge.train(rows[:140], out="model", model=name, epochs=0.2, precision="fp32")
    assert model.report["base_model"]["licence"] in ("apache-2.0", "mit")
    assert len(model.report["base_model"]["commit"]) == 40
    plmforge.export("model", out="exported")
    texts = [row["text"] for row in rows[140:200]] + TEXTS[:3]
    theirs = transformers.pipeline("text-classification", "exported", device="cpu")(texts)
    for ours, expected in zip(model.predict(texts), theirs, strict=True):
        assert ours == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I have lost my card and would like a new one", ENGLISH),
        ("Gefitinib inhibits epidermal growth factor receptor phosphorylation", ENGLISH),
        ("Ich habe meine Karte verloren und möchte eine neue", MULTILINGUAL),
        ("He perdido mi tarjeta y quiero una nueva", MULTILINGUAL),
        ("Я потерял свою карту", MULTILINGUAL),
        ("我的银行卡丢了", MULTILINGUAL),
        ("カードをなくしました", MULTILINGUAL),
        ("บัตรของฉันหาย", MULTILINGUAL),
    ],
)
def test_the_base_model_fits_the_language(text, expected):
    assert choose_base_model([(text,)])[0] == expected


@pytest.mark.parametrize("text", ["我的银行卡丢了，请帮我补办", "บัตรของฉันหาย"])
def test_an_english_model_is_not_trained_on_text_that_it_cannot_read(text):
    rows = [{"text": f"{text} {index}", "label": index % 2} for index in range(40)]
    with pytest.raises(InputError, match="unknown tokens"):
        plmforge.train(rows, model=ENGLISH, out="model")
