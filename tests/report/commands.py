"""Running a command in this process, with the real handling of errors and warnings."""

from click.testing import CliRunner

from evalray.cli import cli


def evalray(*arguments, code=0):
    result = CliRunner().invoke(cli, list(map(str, arguments)), env={"COLUMNS": "80"})
    assert result.exit_code == code, result.output
    return result
