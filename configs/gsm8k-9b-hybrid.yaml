# GRPO on grade-school maths: Qwen3.5-9B, a hybrid of linear and full attention, on one node of 8 GPUs of 80 GB.
# It needs `pip install datasets math-verify`, and fla-core for speed. The export keeps the vision tower.
# This recipe has not run: it passes `check` and `plan`, its memory sizes are estimates, and its learning rate is not
# tuned. Run `chatflow verify` on it first.
compute_flow: grpo
params: {samples_per_prompt: 8, kl_coef: 0.001, dual_clip: 3}
steps: 116  # about two epochs
output_dir: runs/gsm8k-9b-hybrid
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main, split: test}
  template: [{role: user, content: "{question}\nReason step by step, and end with a line such as: #### 42"}]
  chat_template_kwargs: {enable_thinking: false}
  max_prompt_tokens: 512
  prompts_per_step: 128
sampling: {max_new_tokens: 512}
eval: {every: 20, temperature: 0}
device: cuda
pools:
  main: {devices: 8}
models:
  actor:
    role: policy
    path: Qwen/Qwen3.5-9B
    optimizer: {lr: 1e-6, warmup_steps: 10}
    parallel: {tp: 2, zero: 1}
    activation_checkpointing: true
    micro_batch_tokens: 16384
    kv_cache_tokens: 262144
  ref:
    role: policy
    path: Qwen/Qwen3.5-9B
    parallel: {tp: 2}  # 9 GB per GPU
    micro_batch_tokens: 16384
  reward: {role: reward, functions: [math]}
checkpoint: {every: 20}
