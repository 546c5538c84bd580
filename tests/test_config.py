from datetime import date

import pytest

from evalray.cli.options import read_config
from evalray.config import MOST_BYTES, read_yaml
from evalray.errors import InputError
from tests.fuzzing import accepted, mutants

SEEDS = [
    "model: a/b\nworkers: 1:4\nmethod: [none, 'top-k:k=3']\nno-context: yes\n",
    'a: &a {n: 1, day: 2024-01-31}\nb:\n  <<: *a\n  text: "x\\n"\n  more: |\n    y\n',
    "suites:\n  score:\n    - 0x1f\n    - 1.5e+3\n    - ~\n",
]
PIECES = [
    *":-,[]{}?=#'\"\n\t\0 _9é",
    *("*a", "&a ", "<<: ", "---\n", "%YAML 1.1\n", "\\Uffffffff", "\\ud800", "0x_", ":59" * 200),
    *(f" !!{tag} " for tag in ("int", "float", "bool", "timestamp", "binary", "set", "omap")),
    *(f" !!{tag} " for tag in ("str", "null", "map", "seq", "pairs", "python/name:os.sep")),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.yaml"


@pytest.fixture(params=[read_config, lambda path: read_yaml(path, str(path))], ids=["run", "audit"])
def read(request, path):
    def read(text):
        path.write_text(text, "utf-8")
        return request.param(path)

    return read


def chain(first, following, links):
    lines = (f"k{n + 1}: &k{n + 1} {following.replace('@', f'*k{n}')}" for n in range(links))
    return "\n".join([f"k0: &k0 {first}", *lines])


def test_any_yaml_gives_plain_values_or_a_message(read):
    for text, content in accepted(read, mutants(SEEDS, PIECES, 300)):
        assert "Node(" not in repr(content), text


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (chain("x", "[@, @, @, @, @, @, @, @, @]", 12), "line 8: aliases make this longer"),
        (chain("{a: 1}", "{<<: [@, @, @, @, @, @, @, @, @]}", 12), "aliases make this longer"),
        (chain("x", "[@]", 120), "nested too deeply"),
        ("a: " + "[" * 101 + "]" * 101, "nested too deeply"),
        ("a: &a [*a]", r"\*a lies inside"),
        ("#" * (MOST_BYTES + 1), "over 1 MiB"),
        ("a: 1\nb: !!bool maybe", "line 2: the value is not a valid bool"),
        ("a: !!int [1]", "not valid YAML"),
        ('a: "\\Uffffffff"', "not valid YAML"),
        ("a: [0x" + "f" * 5000 + "]", "over 1,000 digits"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(read, text, told):
    with pytest.raises(InputError, match=rf"run\.yaml.*{told}"):
        read(text)


def test_a_config_keeps_the_types_that_stored_runs_have_in_their_fingerprints(path):
    path.write_text("top-k: 010\nargs: &a {n: 1, p: [0.5]}\nmore: {<<: *a, n: 2}\nday: 2024-01-31")
    assert read_config(path) == {
        "top_k": "010",
        "args": {"n": 1, "p": [0.5]},
        "more": {"n": 2, "p": [0.5]},
        "day": date(2024, 1, 31),
    }


def test_a_config_names_a_date_that_does_not_exist(path):
    path.write_text("output: 2024-13-01")
    with pytest.raises(InputError, match=r"line 1: .* not a valid timestamp"):
        read_config(path)


def test_a_config_tells_of_a_key_that_it_passes_over(path, caplog):
    path.write_text("seed: 1\n<<: {limit: 2}")
    assert read_config(path) == {"seed": "1"}
    assert "line 2: passing over '<<'" in caplog.text
