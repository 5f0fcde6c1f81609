# One GPU of 80 GB: a LoRA adapter on Qwen3-8B. The sampler and the learner take turns.
extends: ../recipes/qwen3-8b/flowbalance_lora.yaml
output_dir: runs/one-gpu
cluster: {device: cuda}
