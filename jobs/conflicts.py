#!/usr/bin/env python3
"""`evalray conflicts` as a job: `ray job submit --working-dir . -- jobs/conflicts.py [OPTIONS]`.

It reads conflicts.yaml, beside this file, unless the options name a model or another --config.
"""

from _launch import launch

if __name__ == "__main__":
    launch("conflicts")
