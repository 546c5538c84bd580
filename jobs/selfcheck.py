#!/usr/bin/env python3
"""`evalray selfcheck` as a job: `ray job submit --working-dir . -- jobs/selfcheck.py`.

It reads selfcheck.yaml, beside this file, unless the options name a model or another --config.
"""

from _launch import launch

if __name__ == "__main__":
    launch("selfcheck")
