# What jobs/selfcheck.py runs. Each key is a flag of `evalray selfcheck --help`, and flags win.
# With -m or --config, this file is not read.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Three questions about real things, and three about invented ones.
data: example:prompts
num-samples: 5
max-tokens: 64
scorer:
  - nli
  - probability
# With no `output`, the folder is runs/selfcheck-FINGERPRINT, so an edit here starts a new run.
