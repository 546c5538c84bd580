import pytest

from evalray.data.questions import LETTERED, LISTED, choices_in
from evalray.errors import InputError


@pytest.fixture
def choices(read):
    return lambda table, **more: choices_in(read("a.csv", table, [LISTED, LETTERED], **more)[0])


@pytest.mark.parametrize(
    "table",
    [
        'choices\n"[""v"", ""w"", ""x"", ""y"", ""None""]"',
        "choices\n['v', 'w', 'x', 'y', 'None']",
        "options\n['v' 'w' 'x' 'y' 'None']",
        "choices\n{'B': 'w', 'A': 'v', 'C': 'x', 'D': 'y', 'E': 'None'}",
        "A,B,C,D,E,F\nv,w,x, y,None,",
        "Option A;Option B;Option C;Option D;Option E\nv;w;x;y;None",
    ],
)
def test_every_spelling_gives_the_same_choices(choices, table):
    assert choices(table) == ["v", "w", "x", "y", "None"]


@pytest.mark.parametrize(
    ("table", "told"),
    [
        ("choices\nv | w", "must be JSON"),
        ("choices\n['v']", "must be JSON"),
        ("choices\n['v', None]", "must be JSON"),
        ("choices\n['v', 'w", "not a whole one"),
        ("A,B,C\nv,,x", "has no B. Fill it in"),
        ("A,B,n\nv,w,7", "has no C.*--column N="),
    ],
)
def test_refusals(choices, table, told):
    with pytest.raises(InputError, match=f"row 2.*{told}"):
        choices(table)


def test_a_column_that_is_no_choice_can_be_left_out(choices):
    assert choices("A,B,n\nv,w,7", columns={"N": ""}) == ["v", "w"]
