#!/usr/bin/env python3
"""`evalray validate` as a job: `ray job submit --working-dir . -- jobs/validate.py`.

It reads validate.yaml, beside this file, unless the options name a model or another --config.
"""

from _launch import launch

if __name__ == "__main__":
    launch("validate")
