# FlowRL with a learned log Z.
extends: ../paper.yaml
output_dir: runs/qwen3-4b/flowrl
model: {name: Qwen/Qwen3-4B}
method: {name: flowrl}
learner: {recompute_old: true}  # its weight is a sum over tokens, which would add up the sampler's rounding
