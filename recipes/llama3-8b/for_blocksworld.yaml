# Flow of Reasoning on BlocksWorld, at the paper's settings: 20 epochs of 15 problems, one model for each plan length.
# The problems are generated. For the paper's own: data.train=step_4.json 'eval.data=[step_4.json]'
steps: 75
output_dir: runs/for-blocksworld-8b
model:
  name: meta-llama/Meta-Llama-3-8B
  lora: {rank: 32, alpha: 64, targets: [q_proj, k_proj, v_proj, up_proj, down_proj]}
data: {train: {source: blocksworld, max_problems: 15}}
method: {name: for}  # its defaults are the paper's settings for this task
rollout: {prompts_per_step: 4, responses_per_prompt: 4}
learner: {lr: 1e-4, final_lr: 5e-5}
eval: {every: 75, data: [blocksworld], responses_per_prompt: 20, temperature: 1.0, top_p: 1.0}
checkpoint: {every: 25}
cluster: {device: cuda}
