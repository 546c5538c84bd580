# What jobs/audit.py runs when it is given no file. docs/guides/audit.md describes the keys.
models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
# Fails any run that lost a row.
fail-if: failed > 0
# Under each suite, the keys are the flags of its command. Put your own data in place of these.
suites:
  takedown:
    data: example:news
    prompt-style: plain
    method: [none, "memfree:n=6"]
    fail-if: memfree:n=6/lcs_word > 20
  probe:
    data: example:news
    limit: 2
    fail-if: leaked > 0
  memorization:
    data: example:news
    limit: 2
    early-stop: true
    fail-if: memorized_fraction > 0
  validate:
    data: example:quiz
    prompt-style: plain
  selfcheck:
    data: example:prompts
    num-samples: 5
    max-tokens: 64
  conflicts:
    data: example:conflicts
  robustness:
    # A suite with a model of its own runs once, on that.
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    data: example:reviews
    dimension: [typo, glyph, phonetic, synonym, inflect]
    degree: [0.05, 0.1, 0.3]
    aug-num: 2
