# `cc12m_coupled` against the paper's recipe, and with one change at a time. Each row sees about a million images.
base: cc12m_coupled
rows:
  coupled:
    train: &short {steps: 4000, batch_size: 256}
    checkpoint: &often {every: 1000}
    eval: &light {samples: 5000}
  paper:
    towers: {dino: {weight: 0.001}}
    heads: {per_token: false, width: 512}
    train: {<<: *short, lr_g: 1e-4, lr_d: 4e-4, beta2: 0.9, orthogonal_step: null, warmup_steps: 0, coupling: 0}
    checkpoint: *often
    eval: *light
  no_coupling: {train: {<<: *short, coupling: 0}, checkpoint: *often, eval: *light}
  weak_matching: {train: {<<: *short, matching_weight: 8}, checkpoint: *often, eval: *light}
  plain_adam: {train: {<<: *short, orthogonal_step: null}, checkpoint: *often, eval: *light}
  no_clip_loss: {train: {<<: *short, clip_weight: 0}, checkpoint: *often, eval: *light}
  deep_taps: {towers: {dino: {layers: [3, 7, 12]}}, train: *short, checkpoint: *often, eval: *light}
  light_generator: {model: {blocks: light}, train: *short, checkpoint: *often, eval: *light}
