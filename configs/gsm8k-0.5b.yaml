# GRPO on grade-school maths: a 0.5B model on one GPU of 24 GB. It needs `pip install datasets math-verify`.
# Its memory sizes are estimates, and its learning rate is not tuned. Run `chatflow verify` on it first.
compute_flow: grpo
params: {samples_per_prompt: 8, kl_coef: 0.001, dual_clip: 3}
steps: 230  # about one epoch
output_dir: runs/gsm8k-0.5b
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main, split: test}
  template: [{role: user, content: "{question}\nReason step by step, and end with a line such as: #### 42"}]
  max_prompt_tokens: 512
  prompts_per_step: 32
sampling: {max_new_tokens: 512}
eval: {every: 25, temperature: 0}
device: cuda
pools:
  main: {devices: 1}
models:
  actor:
    role: policy
    path: Qwen/Qwen2.5-0.5B-Instruct
    optimizer: {lr: 2e-6, warmup_steps: 10}  # 9 GB with gradients and AdamW's state
    micro_batch_tokens: 4096
    kv_cache_tokens: 163840  # 2 GB, which holds all rows of a step at once
  ref: {role: policy, path: Qwen/Qwen2.5-0.5B-Instruct, micro_batch_tokens: 16384}
  reward: {role: reward, functions: [math]}
checkpoint: {every: 25}
