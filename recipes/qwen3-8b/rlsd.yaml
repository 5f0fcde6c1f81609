# RLSD: GRPO with token weights from a hindsight teacher, which fade out by step 60.
extends: ../paper.yaml
output_dir: runs/qwen3-8b/rlsd
model: {name: Qwen/Qwen3-8B}
method: {name: rlsd}
