# GRPO with an asymmetric and a dual clip, and no KL term.
extends: ../paper.yaml
output_dir: runs/qwen3-8b/grpo
model: {name: Qwen/Qwen3-8B}
method: {name: grpo}
