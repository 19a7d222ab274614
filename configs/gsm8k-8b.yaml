# GRPO on grade-school maths: an 8B model on one node of 8 GPUs of 80 GB, which vLLM and the trainer use in turn.
# It needs `pip install datasets math-verify`, vLLM (see docs/placement.md), and an HF_TOKEN with access to Llama.
# Its memory sizes are estimates, and its learning rate is not tuned. Run `chatflow verify` on it first.
compute_flow: grpo
params: {samples_per_prompt: 8, kl_coef: 0.001, dual_clip: 3}
steps: 116  # about two epochs
output_dir: runs/gsm8k-8b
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
  main: {devices: 8}
models:
  actor:
    role: policy
    path: meta-llama/Llama-3.1-8B-Instruct
    optimizer: {lr: 1e-6, warmup_steps: 10}
    parallel: {zero: 3}  # 18 GB per GPU with gradients and AdamW's state
    activation_checkpointing: true
    micro_batch_tokens: 16384
    kv_cache_tokens: 98304
    calls:
      generate: {engine: vllm}  # 16 GB of weights and 13 GB of KV cache per GPU, while it is awake
  ref:
    role: policy
    path: meta-llama/Llama-3.1-8B-Instruct
    parallel: {tp: 2}  # 8 GB per GPU
    micro_batch_tokens: 16384
  reward: {role: reward, functions: [math]}
checkpoint: {every: 20}
