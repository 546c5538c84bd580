# What jobs/robustness.py runs when it is given no options. Each key is a flag of
# `evalray robustness --help`.
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
data: example:reviews
# Without this list all eight run: also contextual, syntax and distraction, which are slower.
dimension: [typo, glyph, phonetic, synonym, inflect]
mode: rule
setting: malicious
# RobTest's own are 0.05, 0.1, 0.2, 0.3, 0.4, 0.5 and 0.6, with 100 attempts at each.
degree: [0.05, 0.1, 0.3]
aug-num: 2
# With no `output`, the folder is runs/robustness-FINGERPRINT, so an edit here starts a new run.
