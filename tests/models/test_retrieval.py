import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.blocklist.protected import TextSegment
from evalray.data import Document
from evalray.errors import InputError
from evalray.hashing import digest
from evalray.models.checkpoint import find_checkpoint
from evalray.models.encoder import Encoder
from evalray.models.retrieval import Retriever
from tests import tiny

DOCUMENTS = [Document(f"d{k}", tiny.prose(k, words)) for k, words in enumerate((900, 30, 400))]


def segment(documents):
    return TextSegment(digest([one.text for one in documents]), lambda: documents)


@pytest.fixture(scope="module")
def retriever(tiny_encoder):
    return Retriever(
        find_checkpoint(tiny_encoder), [segment(DOCUMENTS[:2]), segment(DOCUMENTS[2:])]
    )


@settings(max_examples=15)
@given(st.lists(st.sampled_from([tiny.prose(0, 170), "渡し船" * 60, "x" * 700, "\n\n", " é "])))
def test_passages_are_read_whole_and_lose_nothing(retriever, parts):
    encoder, text = retriever.load(), "".join(parts)
    passages = encoder.cut(text)

    assert "".join("".join(passages).split()) == "".join(text.split())
    assert not any(map(encoder.is_cut, passages))


@pytest.mark.parametrize("seed", range(10, 14))
def test_the_match_is_the_nearest_of_all_passages(retriever, seed):
    encoder, query = retriever.load(), tiny.prose(seed, 40)
    passages = [(one.id, text) for one in DOCUMENTS for text in encoder.cut(one.text)]
    similarities = encoder.embed([text for _, text in passages]) @ encoder.embed([query])[0]
    document, text = passages[int(np.argmax(similarities))]

    match = retriever.nearest(query)

    assert (match.document, match.similarity) == (document, pytest.approx(similarities.max()))
    assert match.text.startswith(text.strip())


def test_a_match_runs_on_into_the_next_passage_but_not_the_next_document(retriever):
    _, second, third, *_, last = retriever.load().cut(DOCUMENTS[0].text + " ")
    assert retriever.nearest(second).text == (second + third).strip()
    assert retriever.nearest(last.strip()).text == last.strip()


def test_a_long_query_is_read_to_its_end(retriever):
    query = tiny.prose(99, 900)
    ending = Document("ending", retriever.load().cut(query)[-1])
    match = retriever.updated([segment([*DOCUMENTS, ending])]).nearest(query)
    assert (match.document, match.similarity) == ("ending", pytest.approx(1))


def test_nothing_matches_a_blank_query_or_no_text(retriever):
    assert retriever.nearest(" \n") is None
    assert retriever.updated([]).nearest("the ferry") is None


def test_an_update_embeds_only_new_passages(retriever, monkeypatch):
    embedded, embed = [], Encoder.embed
    monkeypatch.setattr(
        Encoder, "embed", lambda own, texts: embedded.extend(texts) or embed(own, texts)
    )
    new = Document("new", tiny.prose(50, 20))

    newer = retriever.updated([segment(DOCUMENTS[:2]), segment([DOCUMENTS[2], new])])

    assert embedded == [new.text]
    assert newer.nearest(new.text).document == "new"
    assert retriever.nearest(new.text).document != "new"


def test_a_retriever_travels_without_its_tables_or_encoder(retriever):
    pickled = pickle.dumps(retriever)
    assert len(pickled) < 5000
    assert pickle.loads(pickled).nearest("the old ferry") == retriever.nearest("the old ferry")


def test_an_encoder_may_lack_its_pooler_but_no_weight_that_it_uses(tiny_encoder, tmp_path):
    from safetensors.torch import load_file, save_file

    def without(prefix):
        file = shutil.copytree(tiny_encoder, tmp_path / prefix) / "model.safetensors"
        save_file({k: v for k, v in load_file(file).items() if not k.startswith(prefix)}, file)
        return Encoder(find_checkpoint(str(file.parent)), None)

    whole = Encoder(find_checkpoint(tiny_encoder), None)
    assert np.array_equal(without("pooler").embed(["the ferry"])[0], whole.embed(["the ferry"])[0])
    with pytest.raises(InputError, match=r"--encoder: .* lacks \d+ weights"):
        without("encoder.layer.0")
