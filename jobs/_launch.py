"""What the job scripts share. It runs before evalray can be imported."""

import importlib.util
import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def launch(command: str) -> None:
    own_python = HERE.parent / ".venv" / "bin" / "python"
    is_own = Path(sys.prefix) == own_python.parent.parent
    if not importlib.util.find_spec("transformers") and own_python.exists() and not is_own:
        # Started from a shell that has not activated the environment that `make` built.
        os.execv(own_python, [own_python, *sys.argv])
    sys.path.insert(0, str(HERE.parent))
    from evalray.cli import main

    options = sys.argv[1:]
    names = {word.partition("=")[0] if word[:2] == "--" else word[:2] for word in options}
    if not names & {"-m", "--model", "--config"}:
        options = ["--config", str(HERE / f"{command}.yaml"), *options]
    main([command, *options])
