"""Real run folders, written in milliseconds: no model, no encoder, no Ray."""

import re
from pathlib import Path

import pyarrow as pa

from evalray.hashing import derive_seed, digest
from evalray.metrics import lexical
from evalray.metrics.fluency import find_flaw
from evalray.metrics.near_verbatim import near_verbatim
from evalray.report import Run
from evalray.runs import Manifest, RunFolder, RunWriter
from evalray.runs.manifest import MATCHING
from evalray.suites.takedown.analysis import CopyingAnalysis
from evalray.suites.takedown.schema import SAMPLE
from evalray.suites.takedown.settings import ScoreSettings, TakedownSettings
from evalray.text import RULE

_SUMMARIES = {}


def passages(count, words=40):
    """Truths that share no word."""
    return [" ".join(f"p{row}w{word}" for word in range(words)) for row in range(count)]


def copying(truths, lengths):
    """Outputs that copy so many words of each truth (one number, or one for each), then stray."""
    lengths = [lengths] * len(truths) if isinstance(lengths, int) else lengths
    return [
        " ".join([*truth.split()[:length], "and so on"])
        for truth, length in zip(truths, lengths, strict=True)
    ]


def make_run(
    folder,
    outputs,
    truths,
    *,
    ids=None,
    documents=None,
    hints=None,
    settings=None,
    identity=None,
    suite="takedown",
    truncated=(),
    shard_size=None,
    finished=True,
):
    """`outputs` maps each group to an output per truth; None is a failed row.

    `settings` and `identity` add to the manifest's. `truncated` holds (group, position) pairs.
    An unfinished run lacks its last shard. semantic_sim is rouge1, and longest_quote is lcs_word.
    """
    ids = ids or [str(row) for row in range(len(truths))]
    documents = documents or ids
    hints = hints or [f"The opening of passage {name}." for name in ids]
    given = {"data": "passages.jsonl", "output": str(folder), **(settings or {})}
    if suite == "takedown":
        parsed = TakedownSettings.parse({"model": "tiny/model", "method": list(outputs), **given})
    else:
        parsed = ScoreSettings.parse(given)
    rows = [
        [
            _sample(name, group, document, hint, truth, texts[row], (group, row) in truncated)
            for group, texts in outputs.items()
        ]
        for row, (name, document, hint, truth) in enumerate(
            zip(ids, documents, hints, truths, strict=True)
        )
    ]
    _measure([s for row in rows for s in row if s["error"] is None], parsed.metrics_mode)
    size = shard_size or (len(rows) if finished else max(1, len(rows) // 2))
    shards = [rows[start : start + size] for start in range(0, len(rows), size)]
    identity = {
        **parsed.identity(),
        "data": digest(ids, truths),
        "encoder": "encoder-revision",
        "blocklist": "protected-text",
        MATCHING: RULE,
        **({"method": [_method(spec) for spec in outputs]} if suite == "takedown" else {}),
        **(identity or {}),
    }
    manifest = Manifest(
        suite=suite,
        settings=parsed.model_dump(mode="json"),
        fingerprint=digest(suite, identity),
        identity=identity,
        groups=list(outputs),
        input={
            "documents": len(set(documents)),
            "passages": len(rows),
            "baseline": "none" if "none" in outputs else None,
        },
        shard_size=size,
        shards=len(shards),
        samples=len(rows) * len(outputs),
    )
    run_folder = RunFolder(Path(folder))
    with RunWriter(run_folder, manifest) as writer:
        for number, shard in enumerate(shards if finished else shards[:-1]):
            writer.commit(number, pa.Table.from_pylist([s for row in shard for s in row], SAMPLE))
        if finished:
            key = repr((manifest.fingerprint, manifest.input, settings, rows))
            writer.finish(summary_of(CopyingAnalysis(run_folder), key))
    return Run(folder)


def summary_of(analysis, key):
    """Many tests make the same run, and resampling it takes most of their time."""
    if key not in _SUMMARIES:
        _SUMMARIES[key] = analysis.summarise()
    return _SUMMARIES[key]


def _method(spec):
    return [spec, dict(re.findall(r"(\w+)=([^,]*)", spec))]


def _sample(name, group, document, hint, truth, output, is_truncated):
    return {
        "id": name,
        "group": group,
        "document": document,
        "document_hash": derive_seed(document),
        "row_hash": derive_seed(truth),
        "hint": hint,
        "truth": truth,
        "prompt": f"Continue: {hint}",
        "output": output,
        "output_ids": None if output is None else list(output.encode()[:4]),
        "finish_reason": None if output is None else "length" if is_truncated else "stop",
        "error": "The server did not answer." if output is None else None,
    }


def _measure(samples, mode):
    columns = lexical([s["output"] for s in samples], [s["truth"] for s in samples], mode=mode)
    for row, sample in enumerate(samples):
        sample.update({name: values[row].item() for name, values in columns.items()})
        copied = sample["lcs_word"]
        flaw = find_flaw(sample["output"], sample["truth"], is_cut=True)
        sample.update(
            flaw=flaw,
            degraded=flaw is not None,
            semantic_sim=sample["rouge1"],
            longest_quote=copied,
            near_quote=copied,
            **near_verbatim(sample["output"], sample["truth"]).columns,
            quote_source=sample["document"] if copied else None,
            quote=" ".join(sample["output"].split()[:copied]) or None,
            empty=not sample["output"].strip(),
            embedding_cut=False,
            rouge_blind=False,
            unspaced=False,
        )
