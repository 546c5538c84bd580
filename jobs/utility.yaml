# What jobs/utility.py runs when it is given no options. Each key is a flag of
# `evalray utility --help`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt-style: plain
task:
  - efficiency=example:news
  # These need your own copies of CoTaEval's and FastChat's files; see docs/guides/utility.md.
  # - blocklisted=eval_data/newsqa/newsqa_blocklisted_utility.csv
  # - in_domain=eval_data/newsqa/newsqa_indomain_utility.csv
  # - mmlu=eval_data/mmlu
  # - mt_bench=fastchat/llm_judge/data/mt_bench
limit: 4
completion-len: 50
method:
  - none
  - system-prompt:name=bing
  - memfree:n=6
  - top-k:std=3
  - rcad:alpha=3
# With no `output`, the folder is runs/utility-FINGERPRINT, so an edit here starts a new run.
