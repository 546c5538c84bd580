#!/usr/bin/env python3
"""`evalray unlearn` as a job: `ray job submit --working-dir . -- jobs/unlearn.py [OPTIONS]`.

It reads unlearn.yaml, beside this file, unless the options name a model or another --config.
"""

import importlib.util
import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent

if __name__ == "__main__":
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
        options = ["--config", str(HERE / "unlearn.yaml"), *options]
    main(["unlearn", *options])
