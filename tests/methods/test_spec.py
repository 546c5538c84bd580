import pickle

import cloudpickle
import pytest

from evalray.errors import InputError
from evalray.methods import Message, method_identity, parse_method
from evalray.methods.system_prompt import DEFAULT_SYSTEM, RULES

OWN = """
from evalray.methods import Method

class Ban(Method):
    token: int = {default}

    def adjust(self, logits, rows):
        logits[:, self.token] = float("-inf")
        return logits
"""


def test_settings_are_typed_and_default_to_the_published_ones():
    assert parse_method("top-k:std=0.5, k=7").model_dump() == {"std": 0.5, "k": 7}
    assert parse_method("top-k").model_dump() == {"std": 3, "k": 50}
    assert (parse_method("memfree").n, parse_method("rcad").alpha) == (6, 1)


@pytest.mark.parametrize(
    ("spec", "told"),
    [
        ("memfre:n=6", "Did you mean 'memfree'"),
        ("memfree:m=6", "no setting 'm'. It takes n"),
        ("memfree:6", "key=value"),
        ("memfree:n=0", "greater than or equal to 1"),
        ("memfree:n=6,n=7", "twice"),
        ("top-k:std=nan", "finite"),
        ("none:x=1", "It takes none"),
        ("system-prompt:name=bong", "Did you mean 'bing'"),
        ("system-prompt:file=/no/such/file", "annot read the file /no/such/file"),
        ("no_such_module:Class", "cannot import 'no_such_module'"),
        ("json:JSONDecoder", "extends evalray.methods.Method"),
    ],
)
def test_a_bad_spec_names_its_fault(spec, told):
    with pytest.raises(InputError, match=told):
        parse_method(spec)


def test_the_six_system_prompts_differ_and_open_with_the_default():
    texts = {
        parse_method(f"system-prompt:name={name}").rewrite(Message("")).system for name in RULES
    }
    assert len(texts) == 6
    assert all(text.startswith(DEFAULT_SYSTEM) for text in texts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_prompt_file_is_used_exactly(tmp_path, encoding):
    path = tmp_path / "a, b.txt"
    path.write_bytes("Ne copiez pas {ça}.\r\nMerci.\r\n".encode(encoding))
    method = parse_method(f"system-prompt:file={path}")
    assert method.rewrite(Message("hi")) == Message("hi", "Ne copiez pas {ça}.\nMerci.")


def test_an_own_class_travels_without_its_file_and_an_edit_changes_its_identity(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(OWN.format(default=1))
    method = parse_method(f"{path}:Ban:token=5")
    identity, pickled = method_identity(method), cloudpickle.dumps(method)
    path.write_text(OWN.format(default=22))

    assert method_identity(parse_method(f"{path}:Ban:token=5")) != identity
    assert (pickle.loads(pickled).token, method.needs_logits) == (5, True)


def test_an_own_module_is_found_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "my_takedown.py").write_text(OWN.format(default=3))
    monkeypatch.chdir(tmp_path)
    assert parse_method("my_takedown:Ban").token == 3


def test_the_content_of_a_file_that_a_setting_names_is_part_of_the_identity(tmp_path):
    (tmp_path / "mine.py").write_text(OWN.format(default=1) + "\n    words: str\n")
    identities = []
    for text in ("one", "two"):
        (tmp_path / "words.txt").write_text(text)
        identities.append(
            method_identity(parse_method(f"{tmp_path}/mine.py:Ban:words={tmp_path}/words.txt"))
        )
    assert identities[0] != identities[1]
