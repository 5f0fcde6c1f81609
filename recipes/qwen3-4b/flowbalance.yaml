# FlowBalance in our default form, which trains every response.
extends: ../paper.yaml
output_dir: runs/qwen3-4b/flowbalance
model: {name: Qwen/Qwen3-4B}
method: {name: flowbalance}
