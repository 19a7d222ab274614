# GRPO on grade-school maths: a 70B model on five nodes of 8 GPUs of 80 GB. Four train, and one samples with vLLM.
# It needs `pip install datasets math-verify`, vLLM (see docs/placement.md), an HF_TOKEN with access to Llama,
# and an output_dir that every node shares, with room for three checkpoints of 850 GB.
# Its memory sizes are estimates, and its learning rate is not tuned. Run `chatflow verify` on it first.
compute_flow: grpo
params: {samples_per_prompt: 8, kl_coef: 0.001, dual_clip: 3}
steps: 58  # about one epoch
output_dir: runs/gsm8k-70b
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
  main: {devices: 32}
  gen: {devices: 8}
models:
  actor:
    role: policy
    path: meta-llama/Llama-3.1-70B-Instruct
    optimizer: {lr: 5e-7, warmup_steps: 5}
    parallel: {tp: 8, pp: 4}  # 40 GB per GPU with gradients and AdamW's state
    activation_checkpointing: true
    micro_batch_tokens: 8192
    kv_cache_tokens: 327680
    calls:
      generate: {pool: gen, parallel: {tp: 4}, engine: vllm}  # 35 GB of weights and 27 GB of KV cache per GPU
  ref:
    role: policy
    path: meta-llama/Llama-3.1-70B-Instruct
    parallel: {tp: 8, pp: 2}  # 9 GB per GPU
    micro_batch_tokens: 8192
  reward: {role: reward, functions: [math]}
checkpoint: {every: 20}
faults: {hang_seconds: 1200, placement_seconds: 1200}
