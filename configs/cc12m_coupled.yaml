# `cc12m` with what made the flowers learn faster. None of it has been tried at this scale: the table `cc12m_changes`
# ranks the changes first. It keeps the paper's generator, and has no ImageNet classifier, which would flatter FID.
base: cc12m
towers:
  dino: {weight: 1}
heads:
  per_token: true
  width: 256
train:
  lr_g: 5e-4
  lr_d: 1e-3
  beta2: 0.99
  orthogonal_step: 0.5
  warmup_steps: 200
  coupling: 0.9
  calibration: 4096
