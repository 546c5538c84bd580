import pickle
from dataclasses import replace

import pytest

from evalray.blocklist import build_blocklist
from evalray.data import Source, read_documents
from evalray.execution.blocklist import ray_compiler
from evalray.execution.executor import InlineExecutor
from evalray.models.tokenizer import load_tokenizer
from tests import tiny
from tests.commands import write_rows

SEGMENT_BYTES = 2000


@pytest.fixture
def data(tmp_path):
    rows = [{"text": f"{tiny.prose(seed % 35, 40)} <|im_end|> déjà"} for seed in range(40)]
    return write_rows(tmp_path / "corpus.jsonl", rows)


@pytest.fixture
def build(tmp_path, data, tiny_model):
    def build(name, **options):
        documents, tokenizer = read_documents(Source(str(data))), load_tokenizer(tiny_model)
        return build_blocklist(
            tmp_path / name, documents, tokenizer, 6, segment_bytes=SEGMENT_BYTES, **options
        )

    return build


def content(blocklist):
    return {file.name: file.read_bytes() for file in blocklist.index.path.iterdir()}


def test_a_pickled_stage_makes_the_same_files(build, monkeypatch):
    def run(executor, work):
        stages = pickle.loads(pickle.dumps(work.stages))
        InlineExecutor(executor.plan, 1).run(replace(work, stages=stages))

    monkeypatch.setattr("evalray.execution.executor.RayExecutor.run", run)
    with ray_compiler() as compiler:
        assert content(build("staged", compiler=compiler)) == content(build("plain"))
