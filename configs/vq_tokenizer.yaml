# A tokenizer for VQ-Diffusion, from your own shards: 256 px to 32x32 tokens of 4,375 codes. It has not been tuned.
vqvae: {}
towers:
  clip: {name: toy-clip.random, weight: 0} # no caption is used
  dino: {weight: 1} # a perceptual loss
train:
  steps: 100000
  batch_size: 64
  micro_batch: 16
  lr_g: 2e-4
  warmup_steps: 1000
  beta1: 0.9
  beta2: 0.96
  max_grad_norm_g: 1
