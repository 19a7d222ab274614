# GRPO teaches distilgpt2 to continue review openings positively. It needs no GPU.
compute_flow: grpo
params: {samples_per_prompt: 8, kl_coef: 0.04}
steps: 15  # the reward is then near 1, and further steps only add KL
output_dir: runs/grpo-sentiment
data: {train: sentiment/train.jsonl, eval: sentiment/held_out.jsonl, prompts_per_step: 4}
sampling: {max_new_tokens: 16, temperature: 1.0}  # reviews are longer, so the run warns that most are cut off
models:
  actor:
    role: policy
    path: distilbert/distilgpt2
    optimizer: {lr: 4e-5}
  ref: {role: policy, path: distilbert/distilgpt2}
  reward:
    role: reward
    path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
