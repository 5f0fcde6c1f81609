# FlowRL with log Z from the group instead of a head, which is FlowBalance without hindsight.
extends: flowbalance_released.yaml
output_dir: runs/qwen3-8b/flowrl_group_log_z
method: {beta_g: 0}
