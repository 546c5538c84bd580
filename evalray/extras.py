"""The optional parts of an installation."""

from importlib.util import find_spec

from evalray.errors import InputError


def install_command(extra: str | None = None) -> str:
    target = f"'.[{extra}]'" if extra else "."
    return f"In evalray's folder, run `pip install {target}`."


def require(extra: str, *modules: str) -> None:
    """Raise, with the install command, unless the modules that the extra brings are there."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(
            f"This needs {' and '.join(missing)}, from the extra '{extra}'. "
            + install_command(extra)
        )
