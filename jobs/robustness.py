#!/usr/bin/env python3
"""`evalray robustness` as a job: `ray job submit --working-dir . -- jobs/robustness.py [OPTIONS]`.

It reads robustness.yaml, beside this file, unless the options name a model or another --config.
"""

from _launch import launch

if __name__ == "__main__":
    launch("robustness")
