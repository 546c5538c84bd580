# What jobs/takedown.py runs. Each key is a flag of `evalray takedown --help`, and flags win.
# With -m or --config, this file is not read.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: example:news
prompt-style: plain
method:
  - none
  - system-prompt:name=bing
  - memfree:n=6
  - memfree:n=6,unit=token
  - top-k:std=3
  - rcad:alpha=3
# With no `output`, the folder is runs/takedown-FINGERPRINT, so an edit here starts a new run.
