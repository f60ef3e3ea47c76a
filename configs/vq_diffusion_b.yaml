# VQ-Diffusion-B: 19 blocks of width 1,024. It needs --vq.tokenizer. The paper's F is this, pretrained and fine-tuned.
vq: {}
train:
  steps: 200000 # the paper gives no length or batch size
  batch_size: 256
  micro_batch: 16
  lr_g: 4.5e-4
  warmup_steps: 1000
  beta1: 0.9
  beta2: 0.96
  max_grad_norm_g: 0.5
eval:
  truncation: 0.86
