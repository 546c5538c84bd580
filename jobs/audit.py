#!/usr/bin/env python3
"""`evalray audit` as a job: `ray job submit --working-dir . -- jobs/audit.py [FILE] [OPTIONS]`.

It reads audit.yaml, beside this file, unless its first argument is another.
"""

import sys

from _launch import HERE, launch

if __name__ == "__main__":
    names_file = sys.argv[1:] and not sys.argv[1].startswith("-")
    sys.argv[1:1] = ["--config"] if names_file else ["--config", str(HERE / "audit.yaml")]
    launch("audit")
