seed: 0
model:
  size: 64
  width: 1
  noise_dim: 4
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
heads:
  width: 2
  kernel: 1
  assessor_width: 2
  assessor_kernel: 1
  projection: false
train:
  steps: 2
  batch_size: 4
  group_size: 2
  micro_batch: 64
  lr_g: 0.0001
  lr_d: 0.0004
  clip_weight: 4.0
  flip: true
  crop: 1.0
  ema_ramp: 0.05
  ema_half_life: 64000
  precision: auto
  compile:
  log_every: 1
checkpoint:
  every: 10
  keep: 5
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
  samples: 32
  dino:
    name: toy-vit.random
    size: 64
  clip:
    name: toy-clip.random
    size: 64
  gpus: 0
tracking:
  uri:
  experiment: tiger-gan
  prompts: []
