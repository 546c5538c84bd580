# What jobs/unlearn.py runs. Each key is a flag of `evalray unlearn --help`, and flags win.
# With -m or --config, this file is not read.
model: HuggingFaceTB/SmolLM2-135M-Instruct
loss: ga
forget: example:news
# Every loss but ga and finetune also needs text to keep:
# retain: retain.jsonl
limit: 4
batch-size: 2
learning-rate: 1.0e-5
# With no `output`, the folder is runs/unlearn-FINGERPRINT, so an edit here starts a new training.
