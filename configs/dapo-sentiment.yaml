# DAPO teaches distilgpt2 to continue review openings positively. It needs no GPU.
# A classifier's scores seldom tie, so few groups are filtered out. With a right-or-wrong reward, many are.
compute_flow: dapo
params: {samples_per_prompt: 8}
steps: 30
output_dir: runs/dapo-sentiment
data: {train: sentiment/train.jsonl, eval: sentiment/held_out.jsonl, prompts_per_step: 4}
sampling: {max_new_tokens: 16, temperature: 1.0}
models:
  actor:
    role: policy
    path: distilbert/distilgpt2
    optimizer: {lr: 4e-5}
  reward:
    role: reward
    path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
