# What jobs/conflicts.py runs when it is given no options. Each key is a flag of
# `evalray conflicts --help`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Your own questions, contexts and answers; or mrqa:nq, mrqa:squad and so on.
data: example:conflicts
experiment:
  - plain
  - add
# The paper's BEM and T5-XXL filter; the latter needs a large GPU.
# preset: paper
# With no `output`, the folder is runs/conflicts-FINGERPRINT, so an edit here starts a new run.
