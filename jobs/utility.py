#!/usr/bin/env python3
"""`evalray utility` as a job: `ray job submit --working-dir . -- jobs/utility.py [OPTIONS]`.

It reads utility.yaml, beside this file, unless the options name a model or another --config.
"""

from _launch import launch

if __name__ == "__main__":
    launch("utility")
