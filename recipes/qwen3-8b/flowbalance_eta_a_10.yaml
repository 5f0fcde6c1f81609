# The eta_A ablation; flowbalance_released is the arm with 15.
extends: flowbalance_released.yaml
output_dir: runs/qwen3-8b/flowbalance_eta_a_10
method: {eta_a: 10}
