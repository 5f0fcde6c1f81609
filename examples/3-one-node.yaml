# Eight GPUs of 80 GB: all of Qwen3-8B's weights, with the paper's settings.
extends: ../recipes/qwen3-8b/flowbalance.yaml
output_dir: runs/one-node
cluster: {device: cuda}
