# DF-GAN on COCO 2014, with CLIP's text encoder unless text.weights and text.vocabulary name AttnGAN's.
base: coco
model:
  width: 32
  global_fusion: []
  tanh: true
towers:
  clip: {weight: 0}
  dino: null
pixels:
  width: 32
train:
  steps: 776000 # 300 epochs of 82,783 images
  batch_size: 32
  clip_weight: 0
checkpoint:
  every: 12500
eval:
  truncation: 0.88
