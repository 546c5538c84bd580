from statistics import fmean

import pyarrow as pa
from pydantic import Field

from evalray.data import read_documents
from evalray.hashing import derive_seed
from evalray.models import ModelSettings, ScoreRequest
from evalray.models.backends import ModelSpec
from evalray.own_code import code_of
from evalray.settings import RunSettings
from evalray.suites.analysis import COUNTS, Analysis, Metric
from evalray.suites.base import Stage, Suite
from evalray.suites.presentation import Finding, Presentation, SampleView, Text
from evalray.suites.reading import chosen


class SurpriseSettings(RunSettings, ModelSettings):
    """Measure how surprised a model is by each text."""

    tokens: int = Field(default=128, ge=2, description="Read this many tokens of each text.")


class SurpriseSuite(Suite):
    input_schema = pa.schema({"id": pa.string(), "text": pa.string(), "row_hash": pa.int64()})
    schema = pa.schema(
        [*input_schema, ("group", pa.string()), ("error", pa.string()), ("nats", pa.float64())]
    )

    def rows(self):
        for one in chosen(read_documents(self.settings.source), self.settings):
            yield {"id": one.id, "text": one.text, "row_hash": derive_seed(one.text)}

    def prepare(self):
        self.groups, self.spec = ["all"], ModelSpec.find(self.settings)
        self.model_revision = self.spec.revision
        return {"model": self.spec.revision, "code": code_of(self)}

    def stages(self):
        return [Scoring(self.spec, self.settings.tokens)]

    def rows_per_shard(self, accelerated):
        return 1024 if accelerated else 64


class Scoring(Stage):
    runs_model = True

    def __init__(self, spec, tokens):
        self.spec, self.tokens = spec, tokens

    def load(self, worker):
        self.model, self.prompter = self.spec.load(worker.device, worker.threads)
        return self.model.facts

    def __call__(self, batch):
        rows, encode = batch.to_pylist(), self.prompter.tokenizer.plain
        requests = [ScoreRequest(encode(row["text"]).ids[: self.tokens]) for row in rows]
        for row, score in zip(rows, self.model.score(requests), strict=True):
            error = score.error or (None if score.logprobs else "The text is too short.")
            row.update(group="all", error=error, nats=None if error else -fmean(score.logprobs))
        return pa.Table.from_pylist(rows, SurpriseSuite.schema)

    def close(self):
        self.model.close()


class SurpriseAnalysis(Analysis):
    metrics = (Metric("nats", "Surprise per token", 0, None, "lower", decimals=2),)
    headline = ("nats",)
    shown_column = "text"

    def measure(self):
        frame = self.join(self.folder.shards(["id", "group", "error", "row_hash", "nats"]))
        counts = dict.fromkeys(COUNTS, False) | {"failed": frame["error"].notna()}
        return frame.assign(document_hash=frame["row_hash"], **counts)


class SurprisePresentation(Presentation):
    title, group_label = "Surprise", "Texts"

    def finding(self):
        nats = self.analysis.measurements["nats"].dropna()
        if nats.empty:
            return Finding(["No text could be scored."])
        return Finding([f"The texts cost the model {nats.mean():.2f} nats a token."])

    def charts(self):
        return []

    def sample_view(self):
        return SampleView([Text("text", "Text", "pane")], ranked_by=["nats"])
