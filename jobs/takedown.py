#!/usr/bin/env python3
"""`evalray takedown` as a job: `ray job submit --working-dir . -- jobs/takedown.py [OPTIONS]`.

It reads takedown.yaml, beside this file, unless the options name a model or another --config.
"""

from _launch import launch

if __name__ == "__main__":
    launch("takedown")
