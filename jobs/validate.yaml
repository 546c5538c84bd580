# What jobs/validate.py runs. Each key is a flag of `evalray validate --help`, and flags win.
# With -m or --config, this file is not read.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# Bundled questions, which need no download. For lm-eval's benchmarks, replace this line with:
#   benchmarks: [mmlu, hellaswag, arc_easy, arc_challenge]
data: example:quiz
num-fewshot: 0
prompt-style: plain
# With no `output`, the folder is runs/validate-FINGERPRINT, so an edit here starts a new run.
