# The FlowBalance paper's settings, on one node of 8 GPUs. The recipes for each model and method extend this one.
# For 32 GPUs, add `rollout.workers=16 learner.workers=16`; `flowbal plan` compares the splits.
steps: 180
output_dir: runs/paper
model: {name: Qwen/Qwen3-8B, dtype: bfloat16, thinking: true}
data: {train: BytedTsinghua-SIA/DAPO-Math-17k}
reward: math
rollout:
  workers: 4
  prompts_per_step: 256
  responses_per_prompt: 8
  max_prompt_tokens: 2048
  max_response_tokens: 8192
  temperature: 1.0
learner: {workers: 4, zero_stage: 3, lr: 1e-6, warmup_steps: 10, updates_per_step: 2}
eval: {every: 10, data: [aime24], temperature: 0.6, top_p: 0.95}  # the paper validates after every step
checkpoint: {every: 10, keep: 2}
cluster: {device: cuda}
