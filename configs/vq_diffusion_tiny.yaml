# Seconds on a CPU, with a random tokenizer and text encoder and no download. It learns nothing of use.
base: vq_diffusion_b
model:
  size: 64
vq: {tokenizer: random, blocks: 2, width: 16, heads: 2, timesteps: 4}
towers:
  clip: {name: toy-clip.random}
train:
  steps: 20
  batch_size: 16
  warmup_steps: 0
  log_every: 1
checkpoint:
  every: 10
eval:
  samples: 32
  dino: {name: toy-vit.random, size: 64}
  clip: {name: toy-clip.random, size: 64}
