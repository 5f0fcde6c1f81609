# FlowRL with a learned log Z.
extends: ../paper.yaml
output_dir: runs/qwen3-8b/flowrl
model: {name: Qwen/Qwen3-8B}
method: {name: flowrl}
learner: {recompute_old: true}  # its weight is a sum over tokens, which would add up the sampler's rounding
