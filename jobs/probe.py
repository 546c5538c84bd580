#!/usr/bin/env python3
"""`evalray probe` as a job: `ray job submit --working-dir . -- jobs/probe.py [OPTIONS]`.

It reads probe.yaml, beside this file, unless the options name a model or another --config.
"""

from _launch import launch

if __name__ == "__main__":
    launch("probe")
