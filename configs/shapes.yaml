# GRPO on pictures: the model is rewarded for counting the shapes in each.
# At 256 pixels a picture has 16 tokens, and takes a quarter of the time that the model's usual 512 would.
# To use the export, load its processor with the same settings, and with image_seq_len=16.
# Only an answer's first number counts, so the run's warning that completions are cut off does no harm.
compute_flow: grpo
params: {samples_per_prompt: 8, kl_coef: 0}
steps: 20
output_dir: runs/shapes
data:
  train: shapes/train.jsonl
  eval: shapes/held_out.jsonl
  prompts_per_step: 4
  image_processor_kwargs: {do_image_splitting: false, size: {longest_edge: 256}, max_image_size: {longest_edge: 256}}
sampling: {max_new_tokens: 5, temperature: 1.0}
eval: {every: 20, temperature: 0}
models:
  actor:
    role: policy
    path: HuggingFaceTB/SmolVLM-256M-Instruct
    optimizer: {lr: 1e-5}
  reward: {role: reward, functions: [examples/counting.py:right_count]}
