#!/usr/bin/env python3
"""`evalray memorization` as a job: `ray job submit --working-dir . -- jobs/memorization.py`.

It reads memorization.yaml, beside this file, unless the options name a model or another --config.
"""

from _launch import launch

if __name__ == "__main__":
    launch("memorization")
