# VQ-Diffusion-S: 18 blocks of width 192, with convolutions in the feed-forward layers. It needs --vq.tokenizer.
base: vq_diffusion_b
vq:
  blocks: 18
  width: 192
  conv: true
  expansion: 2
train:
  micro_batch: 32
