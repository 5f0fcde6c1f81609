# Flow of Reasoning on Game24, at the paper's settings: 5 epochs of 4,000 offline trajectories, four at a time.
# The puzzles are generated. For the paper's own: data.train=train.json 'eval.data=[24.csv]'
steps: 5000
output_dir: runs/for-game24-13b
model: {name: meta-llama/Llama-2-13b-chat-hf, lora: {rank: 8, alpha: 32, targets: [q_proj, v_proj]}}
data: {train: {source: game24, max_problems: 20}}
method: {name: for, offline: true, replay: 1, beta: 1, epsilon: 0, temperature: 1, local_search_tries: 0}
rollout: {prompts_per_step: 1, responses_per_prompt: 4}
learner: {lr: 1e-5}
eval: {every: 1000, data: [game24], responses_per_prompt: 20, temperature: 1.0, top_p: 1.0, top_k: 10}
checkpoint: {every: 1000}
cluster: {device: cuda}
