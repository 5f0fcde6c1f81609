# Flow of Reasoning for a laptop's CPU.
extends: ../llama3-8b/for_blocksworld.yaml
output_dir: runs/for-blocksworld
deterministic: true
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
learner: {lr: 5e-4, final_lr: 1e-4}
cluster: {device: auto}
