# VQ-Diffusion at 64 px, in minutes on a CPU. Its --vq.tokenizer is a run of vq_tokenizer_flowers.
base: vq_diffusion_b
model:
  size: 64
vq:
  blocks: 3
  width: 96
  heads: 3
  conv: true
  expansion: 1
  text_blocks: 1 # all 12 of CLIP's would cost more than the rest of the step
  timesteps: 25
  mask_rate: 0.9
  aux_weight: 0.05 # the KL alone dwells on the early timesteps, where the caption hardly matters
train:
  steps: 2400
  batch_size: 16
  lr_g: 2e-3
  warmup_steps: 50
  decay_start: 1400
  decay_steps: 1000
  ema_half_life: 2000
checkpoint:
  every: 600
eval:
  samples: 500
  metrics: [fd_dinov2, precision, recall, diversity, clip_score]
  dino: {name: vit_small_patch14_dinov2.lvd142m, size: 112}
