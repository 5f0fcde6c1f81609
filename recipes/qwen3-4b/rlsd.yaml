# RLSD: GRPO with token weights from a hindsight teacher, which fade out by step 60.
extends: ../paper.yaml
output_dir: runs/qwen3-4b/rlsd
model: {name: Qwen/Qwen3-4B}
method: {name: rlsd}
