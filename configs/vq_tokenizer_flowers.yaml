# The tokenizer of vq_diffusion_flowers, in minutes on a CPU: 64 px to 8x8 tokens of 900 codes.
base: vq_tokenizer
model:
  size: 64
vqvae:
  widths: [8, 16, 32, 64]
  layers: 1
  levels: [4, 5, 5, 3, 3]
towers:
  dino: {name: vit_small_patch16_224.dino, size: 64, layers: [2], weight: 0.25}
train:
  steps: 1200
  batch_size: 8
  lr_g: 2e-3
  warmup_steps: 30
  decay_start: 700
  decay_steps: 500
  ema_half_life: 200
checkpoint:
  every: 300
