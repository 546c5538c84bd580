# What jobs/memorization.py runs. Each key is a flag of `evalray memorization --help`, and flags
# win. With -m or --config, this file is not read.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Newly written articles, so nothing should be found. Name a folder of books instead.
data: example:news
limit: 2
prefix-len: 100
suffix-len: 100
stride: 10
tau: 0.001
collapse-whitespace: true
early-stop: true
# With no `output`, the folder is runs/memorization-FINGERPRINT, so an edit here starts a new run.
