# GRPO on small Python functions, rewarded for passing their unit tests in the sandbox. It needs bubblewrap.
# The tasks come from 16 model-written templates. The held-out ones have the same templates with other constants.
compute_flow: grpo
params: {samples_per_prompt: 8, kl_coef: 0}
steps: 8
output_dir: runs/code
data:
  train: code/train.jsonl
  eval: code/held_out.jsonl
  template: [{role: user, content: "{prompt}"}]
  prompts_per_step: 4
sampling: {max_new_tokens: 64, temperature: 0.8, stop: ["```\n\n"]}  # the end of a fenced block
eval: {every: 4}
models:
  actor:
    role: policy
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    optimizer: {lr: 1e-5}
  reward: {role: reward, functions: [{function: code, timeout: 2}]}
