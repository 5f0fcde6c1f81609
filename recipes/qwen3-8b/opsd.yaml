# OPSD: distillation from the initial weights, given hindsight.
extends: ../paper.yaml
output_dir: runs/qwen3-8b/opsd
model: {name: Qwen/Qwen3-8B}
method: {name: opsd}
