# GRPO on an agent that is written for OpenAI's client: it may call a calculator, and is rewarded for the right answer.
# It needs `pip install openai`.
compute_flow: examples/agent.py:compute_flow
params: {samples_per_prompt: 8}
steps: 5
output_dir: runs/agent
data: {train: arithmetic/train.jsonl, eval: arithmetic/held_out.jsonl, prompts_per_step: 2}
sampling: {max_new_tokens: 48, temperature: 1.0}
models:
  actor:
    role: policy
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    optimizer: {lr: 1e-5}
