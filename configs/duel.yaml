# Two policies play a zero-sum game: one steers a review towards blame, and the other finishes it with praise.
# The metric `reward` is the attacker's reward, and `defender/reward` is 1 minus that.
compute_flow: examples/duel.py:compute_flow
params: {samples_per_prompt: 8}
steps: 30
output_dir: runs/duel
data: {train: sentiment/train.jsonl, eval: sentiment/held_out.jsonl, prompts_per_step: 4}
sampling: {max_new_tokens: 8, temperature: 1.0}
models:
  attacker:
    role: policy
    path: distilbert/distilgpt2
    optimizer: {lr: 4e-5}
  defender:
    role: policy
    path: distilbert/distilgpt2
    optimizer: {lr: 4e-5}
  reward:
    role: reward
    path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
