# OPSD: distillation from the initial weights, given hindsight.
extends: ../paper.yaml
output_dir: runs/qwen3-4b/opsd
model: {name: Qwen/Qwen3-4B}
method: {name: opsd}
