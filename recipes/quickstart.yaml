# A 135M model learns two-digit sums on a laptop's CPU.
steps: 20
output_dir: runs/quickstart
deterministic: true
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: sums}
reward: last_number  # this model never boxes an answer
method: {name: flowbalance}
rollout: {prompts_per_step: 4, responses_per_prompt: 8, max_prompt_tokens: 512, max_response_tokens: 16}
learner: {lr: 2e-5}
eval: {every: 10, data: [sums], temperature: 1.0, top_p: 1.0}
checkpoint: {every: 20, keep: 1}
