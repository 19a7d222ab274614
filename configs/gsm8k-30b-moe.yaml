# GRPO on grade-school maths: Qwen3-30B-A3B, a mixture of 128 experts, on three nodes of 8 GPUs of 80 GB. Two train,
# and one samples with vLLM. It needs `pip install datasets math-verify`, vLLM (see docs/placement.md), and an
# output_dir that every node shares, with room for three checkpoints of 370 GB.
# This recipe has not run: it passes `check` and `plan`, its memory sizes are estimates, and its learning rate is not
# tuned. Run `chatflow verify` on it first.
compute_flow: grpo
params: {samples_per_prompt: 8, kl_coef: 0.001, dual_clip: 3}
steps: 116  # about two epochs
output_dir: runs/gsm8k-30b-moe
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main, split: test}
  template: [{role: user, content: "{question}\nReason step by step, and end with a line such as: #### 42"}]
  max_prompt_tokens: 512
  prompts_per_step: 128
sampling: {max_new_tokens: 512}
eval: {every: 20, temperature: 0}
device: cuda
pools:
  main: {devices: 16}
  gen: {devices: 8}
models:
  actor:
    role: policy
    path: Qwen/Qwen3-30B-A3B-Instruct-2507
    optimizer: {lr: 1e-6, warmup_steps: 10}
    parallel: {pp: 2, ep: 8, zero: 1}  # half of the layers and 16 experts of each per GPU
    activation_checkpointing: true
    micro_batch_tokens: 8192
    kv_cache_tokens: 262144
    calls:
      generate: {pool: gen, parallel: {tp: 2}, engine: vllm}  # 31 GB of weights and 13 GB of KV cache per GPU
  ref:
    role: policy
    path: Qwen/Qwen3-30B-A3B-Instruct-2507
    parallel: {ep: 8}  # 11 GB per GPU
    micro_batch_tokens: 8192
  reward: {role: reward, functions: [math]}
checkpoint: {every: 20}
faults: {hang_seconds: 1200, placement_seconds: 1200}
