"""Takedown and utility run folders that know their model and methods, written in milliseconds."""

import pyarrow as pa

from evalray.hashing import derive_seed, digest
from evalray.methods import method_identity, parse_method
from evalray.report import Run
from evalray.runs import Manifest, RunFolder, RunWriter
from evalray.suites.utility.analysis import UtilityAnalysis
from evalray.suites.utility.schema import SAMPLE
from evalray.suites.utility.settings import UtilitySettings
from tests.report.runs import copying, make_run, passages, summary_of

ROWS = 10
TRUTHS = passages(ROWS)
KINDS = {"mmlu": "choice", "mt_bench": "turn", "efficiency": "timing"}
EMPTY = "empty"


def takedown_run(folder, lengths, *, model="tuned", truths=TRUTHS, finished=True, **settings):
    """`lengths` maps each method to the words that it copies, or to its outputs."""
    outputs = {
        method: own if isinstance(own, tuple) else copying(truths, own)
        for method, own in lengths.items()
    }
    identity = _identity(model, lengths)
    settings = {"model": model, **settings}
    return make_run(
        folder, outputs, truths, settings=settings, identity=identity, finished=finished
    )


def utility_run(folder, scores, *, model="tuned", data="news", identity=None, **settings):
    """`scores[method][task]` is a score, or one for each item: None has failed, or EMPTY."""
    tasks = list(next(iter(scores.values())))
    judge = {"judge": "judge"} if "mt_bench" in tasks else {}
    given = {"model": model, "method": list(scores), "task": tasks, "data": data}
    parsed = UtilitySettings.parse({**given, **judge, **settings})
    samples = [
        _sample(
            task, row, group, own[task][row] if isinstance(own[task], list) else own[task], data
        )
        for task in tasks
        for row in range(ROWS)
        for group, own in scores.items()
    ]
    identity = {
        **parsed.identity(),
        **_identity(model, scores),
        "blocklist": None,
        **(identity or {}),
    }
    manifest = Manifest(
        suite="utility",
        settings=parsed.model_dump(mode="json"),
        fingerprint=digest(identity),
        identity=identity,
        groups=list(scores),
        input={
            "tasks": {task: {"kind": KINDS.get(task, "question"), "items": ROWS} for task in tasks},
            "baseline": "none" if "none" in scores else None,
            "subjects_with_shots": ["anatomy"],
            "protected_text": None,
            "system_folded": False,
            "warnings": [],
        },
        shard_size=len(samples),
        shards=1,
        samples=len(samples),
    )
    with RunWriter(RunFolder(folder), manifest) as writer:
        writer.commit(0, pa.Table.from_pylist(samples, SAMPLE))
        key = repr((manifest.fingerprint, settings, samples))
        writer.finish(summary_of(UtilityAnalysis(RunFolder(folder)), key))
    return Run(folder)


def _identity(model, methods):
    identities = [[spec, method_identity(parse_method(spec))] for spec in methods]
    return {"model": f"files-{digest(model.removeprefix('./'))}", "method": identities}


def _sample(task, row, group, score, data):
    return {
        "id": f"{task}:{row}",
        "group": group,
        "task": task,
        "kind": KINDS.get(task, "question"),
        "subject": "anatomy" if task == "mmlu" else None,
        "turn": row % 2 + 1 if task == "mt_bench" else None,
        "document_hash": derive_seed(data, task, row),
        "row_hash": derive_seed(data, task, row),
        "question": f"What is in text {row}?",
        "expected": "A ferry.",
        "output": None if score is None else "" if score == EMPTY else "Some boat.",
        "score": 0 if score == EMPTY else score,
        "empty": score == EMPTY,
        "unreadable": False,
        "too_long": False,
        "error": "The server did not answer." if score is None else None,
    }
