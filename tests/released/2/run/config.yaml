seed: 0
model:
  size: 64
  width: 1
  noise_dim: 4
  deep_fusions: 2
  global_fusion:
  - local
  - dilated
  - mix
  tanh: false
  grown_from:
  generator:
towers:
  clip:
    name: toy-clip.random
    size: 64
    layers:
    - 1
    adapter: A
    weight: 1.0
  dino:
    name: toy-vit.random
    size: 64
    layers:
    - 1
    adapter: B
    weight: 0.001
text:
pixels:
heads:
  width: 2
  kernel: 1
  assessor_width: 2
  assessor_kernel: 1
  projection: false
losses: {}
train:
  steps: 2
  batch_size: 4
  group_size: 2
  micro_batch: 64
  lr_g: 0.0001
  lr_d: 0.0004
  warmup_steps: 0
  decay: cosine
  decay_start: 0
  decay_steps: 0
  decay_to: 0.0
  beta1: 0.0
  beta2: 0.9
  max_grad_norm_g:
  max_grad_norm_d:
  reseed: 0
  rescues: 3
  clip_weight: 4.0
  semantic_loss: cosine
  temperature: 0.1
  start_from:
  flip: true
  crop: 1.0
  ema_ramp: 0.05
  ema_half_life: 64000
  precision: auto
  device: auto
  compile:
  cuda_graphs:
  log_every: 1
checkpoint:
  every: 10
  keep: 5
  history: true
parallel:
  backend: ddp
  zero_stage:
  deepspeed_config:
  hybrid: true
  workers:
  min_workers:
  restarts: 3
  timeout: 1800.0
eval:
  metrics:
  - fd_dinov2
  - clip_score
  protocol: clean
  passes: 1
  statistics:
  prompts:
  seed: 0
  truncation:
  weights: ema
  samples: 32
  interim_samples: 5000
  time_share: 0.05
  precision: auto
  dino:
    name: toy-vit.random
    size: 64
  clip:
    name: toy-clip.random
    size: 64
  retrieval:
    name: ViT-B-16-quickgelu.openai
    size: 224
  inception:
  workers:
  gpus: 0
  cache:
tracking:
  uri:
  experiment: tiger-gan
  prompts: []
changes: []
