import math
import pickle

import pytest

from evalray.errors import InputError
from evalray.methods import METHODS, parse_method
from evalray.report.gates import parse_gates
from evalray.suites.selfcheck.scorers import SCORERS, parse_scorer
from tests.fuzzing import accepted, mutants

PIECES = [*":=,-_ ./<>!'\"\n\0~é٣\udc80", "nan", "inf", "1e999", "9" * 5000, "-1", "0", "true"]


def settings_of(parse, names):
    """Every setting of every kind. The names stay whole, as another name may be a module's."""
    for name in names:
        keys = list(type(parse(name)).model_fields) or ["n"]
        seeds = [f"{key}={value}" for key in keys for value in ("2", "0.5", f"a, {keys[0]}=1")]
        yield from (f"{name}:{settings}" for settings in mutants(seeds, PIECES, 40))


@pytest.mark.parametrize(("parse", "names"), [(parse_method, METHODS), (parse_scorer, SCORERS)])
def test_a_spec_gives_finite_settings_that_travel_or_a_message(parse, names):
    for spec, parsed in accepted(parse, settings_of(parse, names)):
        values = parsed.model_dump()
        assert all(math.isfinite(one) for one in values.values() if isinstance(one, float)), spec
        assert pickle.loads(pickle.dumps(parsed)).model_dump() == values


def test_a_gate_means_the_same_when_written_out_again():
    seeds = ["lcs_word > 20", "memfree:n=6/rouge_l.max>=0.5", "a/b / pass@1 != -1e-3"]
    for _, (gate,) in accepted(lambda text: parse_gates([text]), mutants(seeds, PIECES, 2000)):
        group = f"{gate.group}/" if gate.group else ""
        (again,) = parse_gates([f"{group}{gate.name} {gate.operator} {gate.threshold!r}"])
        assert vars(again) | {"text": gate.text} == vars(gate)
        assert math.isfinite(gate.threshold)


def test_a_file_name_that_is_not_utf_8_gets_a_message():
    with pytest.raises(InputError, match="not UTF-8"):
        parse_method("system-prompt:file=caf\udce9.txt")


def test_a_method_file_that_exits_on_import_is_no_success(tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit(0)")
    with pytest.raises(InputError, match=r"cannot import .*SystemExit"):
        parse_method(f"{tmp_path}/mine.py:Mine")
