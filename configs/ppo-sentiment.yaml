# PPO teaches distilgpt2 to continue review openings positively. It needs no GPU.
compute_flow: ppo
params: {kl_coef: 0.02}
steps: 30
output_dir: runs/ppo-sentiment
data: {train: sentiment/train.jsonl, eval: sentiment/held_out.jsonl, prompts_per_step: 32}
sampling: {max_new_tokens: 16, temperature: 1.0}  # reviews are longer, so the run warns that most are cut off
models:
  actor:
    role: policy
    path: distilbert/distilgpt2
    optimizer: {lr: 4e-5}
  critic:
    role: critic
    path: distilbert/distilgpt2
    optimizer: {lr: 1e-4}
  ref: {role: policy, path: distilbert/distilgpt2}
  reward:
    role: reward
    path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
