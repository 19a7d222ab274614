# GRPO on grade-school maths, rewarded for the right final answer. It needs `pip install datasets math-verify`.
# The model is small enough for a CPU and seldom right, so this shows the set-up, not a gain.
compute_flow: grpo
params: {samples_per_prompt: 8, kl_coef: 0.04}
steps: 10
output_dir: runs/gsm8k-cpu
data:
  train: {path: openai/gsm8k, subset: main}
  template: [{role: user, content: "{question}"}]
  prompts_per_step: 2
sampling: {max_new_tokens: 192, temperature: 0.8}
models:
  actor:
    role: policy
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    optimizer: {lr: 5e-6}
  ref: {role: policy, path: HuggingFaceTB/SmolLM2-135M-Instruct}
  reward: {role: reward, functions: [math]}
