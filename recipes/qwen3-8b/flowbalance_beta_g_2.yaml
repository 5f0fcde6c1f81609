# The beta_G ablation, from step 1; flowbalance_released is the arm with 1.
extends: flowbalance_released.yaml
output_dir: runs/qwen3-8b/flowbalance_beta_g_2
method: {beta_g: 2}
