# FlowBalance in our default form, which trains every response.
extends: ../paper.yaml
output_dir: runs/qwen3-8b/flowbalance
model: {name: Qwen/Qwen3-8B}
method: {name: flowbalance}
