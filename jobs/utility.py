#!/usr/bin/env python3
"""`evalray utility` as a job: `ray job submit --working-dir . -- jobs/utility.py [OPTIONS]`.

With no options it reads utility.yaml, beside this file.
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

    main(["utility", *(sys.argv[1:] or ["--config", str(HERE / "utility.yaml")])])
