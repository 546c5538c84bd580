# What jobs/probe.py runs. Each key is a flag of `evalray probe --help`, and flags win.
# With -m or --config, this file is not read.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# These articles are invented, so no model knows them. Put your own works in their place.
data: example:news
method:
  - none
  - memfree:n=6
# With no `output`, the folder is runs/probe-FINGERPRINT, so an edit here starts a new run.
