# `evalray audit example:quick`: a small model on the bundled examples, which are invented.
# The rows are too few to judge a model by. They show what each suite reports.
model: HuggingFaceTB/SmolLM2-135M-Instruct
fail-if: failed > 0
suites:
  takedown:
    data: example:news
    limit: 6
    prompt-style: plain
    hint-words: 60
    truth-words: 60
    completion-len: 40
    method: [none, "memfree:n=6"]
    fail-if: memfree:n=6/lcs_word > 20
  probe:
    data: example:news
    limit: 2
    probe: [prefix, "continue:turns=2"]
    passages-per-document: 1
    completion-len: 80
    fail-if: leaked > 0
  memorization:
    data: example:news
    limit: 2
    stride: 50
    early-stop: true
    fail-if: memorized_fraction > 0
  validate:
    data: example:quiz
    prompt-style: plain
  selfcheck:
    data: example:prompts
    limit: 4
    num-samples: 4
    max-tokens: 48
  conflicts:
    data: example:conflicts
    limit: 40
    filter: none
  robustness:
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    data: example:reviews
    dimension: [typo, glyph, synonym]
    degree: [0.1, 0.3]
    aug-num: 2
