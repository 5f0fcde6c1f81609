# Flow of Reasoning on PrOntoQA, at the paper's settings: 40 epochs of 50 problems.
# The problems are generated. For the public ones, put 345hop_random_true.json in the place of each `prontoqa`.
steps: 200
output_dir: runs/for-prontoqa-8b
model: {name: meta-llama/Meta-Llama-3-8B, lora: {rank: 8, alpha: 32, targets: [q_proj, v_proj]}}
data: {train: {source: prontoqa, max_problems: 50}}
method:
  name: for
  epsilon: [0.4, 0.01]
  temperature: [2, 1]
  beta: 1
  replay: 0.5
  local_search_tries: 6
  local_search_steps: 1
rollout: {prompts_per_step: 10, responses_per_prompt: 4}
learner: {lr: 5e-6}
eval:
  every: 200
  data: [prontoqa, {source: prontoqa, split: ood}]
  responses_per_prompt: 32
  temperature: 0.5
  top_p: 1.0
checkpoint: {every: 50}
cluster: {device: cuda}
