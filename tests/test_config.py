import pytest

from evalray.cli.options import read_config
from evalray.data.config import MOST_BYTES, read_yaml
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
        ("a: &a [*a]", "nested too deeply"),
        ("#" * (MOST_BYTES + 1), "over 1 MiB"),
        ("a: 1\nb: !!bool maybe", "line 2: the value is not a valid bool"),
        ("a: !!int [1]", "not valid YAML"),
        ('a: "\\Uffffffff"', "not valid YAML"),
        ("a: [0x" + "f" * 5000 + "]", "over 1,000 digits"),
        ("column:\n  text: a\n  text: b", "line 3: 'text' is set twice"),
        ("column:\n\ttext: a", "Indent with spaces"),
        ("a:\xa01\nb: 2", "no-break spaces"),
        ('data: "C:\\Users"', "Windows path"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(read, text, told):
    with pytest.raises(InputError, match=rf"run\.yaml.*{told}"):
        read(text)


def test_a_config_passes_values_as_flags_would(path):
    path.write_text(
        "top-k: 010\noutput: 2024-13-01\nno-context: yes\nlabel: [no, yes, 2]\n"
        "label-map: {0: 1, true: toxic}\nthreshold: [0.5]"
    )
    assert read_config(path) == {
        "top_k": "010",
        "output": "2024-13-01",
        "no_context": True,
        "label": ["no", "yes", "2"],
        "label_map": {"0": "1", "true": "toxic"},
        "threshold": ["0.5"],
    }


def test_a_servers_own_fields_keep_their_types(path):
    path.write_text("judge-extra-body: {top_k: 5, seed: null}")
    assert read_config(path) == {"judge_extra_body": {"top_k": 5, "seed": None}}


def test_engine_arguments_keep_the_types_that_stored_runs_have_in_their_fingerprints(path):
    path.write_text("engine-arg: {<<: {n: 1, p: [0.5, true]}, n: 2}")
    assert read_config(path) == {"engine_arg": {"n": 2, "p": [0.5, True]}}


def test_an_alias_takes_the_type_of_each_place_where_it_stands(path):
    path.write_text("seed: &n 5\nengine-arg: {seed: *n}")
    assert read_config(path) == {"seed": "5", "engine_arg": {"seed": 5}}


def test_a_merge_key_gives_settings_and_those_beside_it_win(read):
    assert read("seed: 1\n<<: [{limit: 2, seed: 5}, {limit: 3}]") == {"seed": "1", "limit": "2"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_as_windows_saves_it(path, encoding):
    path.write_bytes("data: C:\\new\\café.csv\r\n".encode(encoding))
    assert read_config(path) == {"data": "C:\\new\\café.csv"}


def test_a_syntax_error_names_the_line_and_does_not_quote_it(read):
    with pytest.raises(InputError, match=r"not valid YAML.*line 2") as caught:
        read('a: 1\nblocklist: "redis://:hunter2@db:6379')
    assert "hunter2" not in str(caught.value)
