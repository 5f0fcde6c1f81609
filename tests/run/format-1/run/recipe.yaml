seed: 0
steps: 3
output_dir: run
deterministic: true
profile_step: null
model:
  name: model
  dtype: float32
  lora: null
  thinking: true
data:
  train:
    source: sums
    name: null
    split: null
    subset: null
    columns:
      problem: null
      answer: null
      solution: null
      id: null
    instruction: null
    max_problems: 10
reward: tests.support.rewards:coin
grading:
  workers: null
  timeout_seconds: 5.0
method:
  name: rlsd
  importance_cap: null
  clip_low: 0.2
  clip_high: 0.28
  dual_clip: 3.0
  kl_coef: 0.0
  skip_equal_rewards: true
  lam: 0.5
  lam_decay_steps: 60
  weight_clip: 0.2
  teacher_refresh_steps: 2
hindsight:
  context: auto
  template: "{problem}\n\nHere is a correct solution:\n\n{context}\n\nNow solve the
    problem yourself, correctly."
  max_prompt_tokens: 10240
rollout:
  engine: auto
  workers: 1
  tensor_parallel: 1
  prompts_per_step: 2
  responses_per_prompt: 4
  max_prompt_tokens: 2048
  max_response_tokens: 12
  temperature: 0.7
  top_p: 1.0
  max_staleness: 1
  max_sequences: 256
  kv_cache_dtype: auto
  gpu_memory_share: 0.85
learner:
  workers: 1
  zero_stage: 2
  lr: 0.001
  warmup_steps: 0
  beta1: 0.9
  beta2: 0.999
  weight_decay: 0.01
  max_grad_norm: 1.0
  updates_per_step: 1
  recompute_old: false
  micro_batch_tokens: null
  recompute_layers: null
  compile: null
  offload_optimizer: false
eval:
  every: 0
  data: []
  responses_per_prompt: 1
  temperature: 0.6
  top_p: 0.95
  top_k: 0
  max_response_tokens: null
checkpoint:
  every: 2
  keep: 2
cluster:
  address: null
  device: cpu
  placement: auto
  schedule_timeout_seconds: 120.0
  hang_timeout_seconds: 3600.0
  max_restarts: 3
  sync_bucket_megabytes: 256.0
wandb: null
versions:
  format: '1'
  flowbal: 0.1.0
  torch: 2.14.0
  transformers: 5.27.1
  vllm: 0.36.0
  deepspeed: 0.20.4
  ray: 2.61.0
  peft: 0.22.0
