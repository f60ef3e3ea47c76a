# The paper's model on CUB's birds. The paper gives no schedule.
train:
  steps: 138000 # 1,000 epochs of 8,855 images
  batch_size: 64
checkpoint:
  every: 2500
eval:
  protocol: galip # as the paper's Table 1 probably is
  passes: 12 # as GALIP's code makes
  metrics: [fid, fd_dinov2, clip_score]
