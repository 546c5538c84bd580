import json
import sys

import pytest

from evalray.blocklist import Blocklist, build_blocklist
from evalray.data import Source, read_documents
from evalray.models.tokenizer import load_tokenizer
from tests import tiny
from tests.commands import write_rows
from tests.execution.cluster import HEAD_ADDRESS, Cluster

PART_CHARACTERS = 2000
SMALL_SEGMENTS = f"""
from evalray.blocklist import parts
from evalray.cli import main
parts.PART_CHARACTERS = {PART_CHARACTERS}
main()
"""


@pytest.mark.cluster
def test_a_cluster_without_a_shared_disk_builds_what_one_process_builds(
    tmp_path, tiny_model, monkeypatch
):
    monkeypatch.setattr("evalray.blocklist.parts.PART_CHARACTERS", PART_CHARACTERS)
    rows = [{"text": f"{tiny.prose(seed % 35, 40)} <|im_end|> déjà"} for seed in range(40)]
    data = write_rows(tmp_path / "corpus.jsonl", rows)
    plain = build_blocklist(
        tmp_path / "plain", read_documents(Source(str(data))), load_tokenizer(tiny_model), 6
    )
    with Cluster(tmp_path / "cluster", hidden=[tiny_model]) as cluster:
        cluster.add_worker("worker")
        built = cluster.home / "list"
        arguments = ["-d", data, "-m", tiny_model, "-o", built, "--address", HEAD_ADDRESS, "--json"]
        said = cluster.head.run(
            sys.executable, "-c", SMALL_SEGMENTS, "blocklist", "build", *arguments
        )
    facts = json.loads(said[said.index("{") :])
    assert (facts["digest"], facts["repeated"]) == (plain.filter.digest, 5)
    assert facts["segments"] > 3

    def content(folder):
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    assert content(Blocklist.open(built).index.path) == content(plain.index.path)
