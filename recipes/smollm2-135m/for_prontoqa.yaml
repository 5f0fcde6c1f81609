# Flow of Reasoning on PrOntoQA, for a laptop's CPU.
extends: ../llama3-8b/for_prontoqa.yaml
steps: 75
output_dir: runs/for-prontoqa
deterministic: true
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
rollout: {prompts_per_step: 4}
learner: {lr: 5e-4, final_lr: 1e-4}
eval: {every: 75}
checkpoint: {every: 25}
cluster: {device: auto}
