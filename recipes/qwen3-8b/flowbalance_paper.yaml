# FlowBalance as in the paper's equations, the form that its proofs describe.
extends: ../paper.yaml
output_dir: runs/qwen3-8b/flowbalance_paper
model: {name: Qwen/Qwen3-8B}
method: {name: flowbalance, rho: 0, log_z_from: current, loss_scale: 0.5}
