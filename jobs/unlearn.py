#!/usr/bin/env python3
"""`evalray unlearn` as a job: `ray job submit --working-dir . -- jobs/unlearn.py [OPTIONS]`.

It reads unlearn.yaml, beside this file, unless the options name a model or another --config.
"""

from _launch import launch

if __name__ == "__main__":
    launch("unlearn")
