# Flow of Reasoning on Game24, for a laptop's CPU.
extends: ../llama2-13b/for_game24.yaml
steps: 150
output_dir: runs/for-game24
deterministic: true
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
task: {shots: 2, max_step_tokens: 32}
rollout: {prompts_per_step: 2, responses_per_prompt: 8}
learner: {lr: 5e-4, final_lr: 1e-4}
eval: {every: 150}
checkpoint: {every: 50}
cluster: {device: auto}
