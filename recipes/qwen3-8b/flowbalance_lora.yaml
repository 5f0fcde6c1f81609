# One GPU, on which the sampler and the learner take turns. The batch and the rate are not the paper's.
extends: flowbalance.yaml
output_dir: runs/qwen3-8b/flowbalance_lora
model: {lora: {rank: 32}}
rollout: {workers: 1, prompts_per_step: 32}
learner: {workers: 1, zero_stage: 1, lr: 1e-5}
cluster: {placement: shared}
