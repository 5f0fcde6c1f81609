# The stability run. For its baseline: qwen3-8b/grpo steps=400.
extends: flowbalance_released.yaml
output_dir: runs/qwen3-8b/flowbalance_400_steps
steps: 400
