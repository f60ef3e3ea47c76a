# DF-GAN on CUB's birds.
base: dfgan_coco
train:
  steps: 360000 # 1,300 epochs of 8,855 images
checkpoint:
  every: 2500
eval:
  passes: 10
