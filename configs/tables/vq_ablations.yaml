# The ablations of VQ-Diffusion, on CUB or flowers. Give --vq.tokenizer. Each row is a config too: vq_ablations/mask_0_9.
base: vq_diffusion_b
rows:
  base: {}

  timesteps_10: {vq: {timesteps: 10}}
  timesteps_25: {vq: {timesteps: 25}}
  timesteps_50: {vq: {timesteps: 50}}
  timesteps_200: {vq: {timesteps: 200}}

  # The final mask rate. The base masks all but one in 100,000, and 0 only replaces. The paper finds 0.9 best.
  mask_0: {vq: {mask_rate: 0}}
  mask_0_5: {vq: {mask_rate: 0.5}}
  mask_0_8: {vq: {mask_rate: 0.8}}
  mask_0_9: {vq: {mask_rate: 0.9}}

  autoregressive: {vq: {autoregressive: true}}

  # These train the base again, and only sample differently. With a run of it, `tiger eval` gives the same for less.
  truncation_0_7: {eval: {truncation: 0.7}}
  truncation_0_95: {eval: {truncation: 0.95}}
  truncation_1: {eval: {truncation: 1}}
  sampling_25: {eval: {sampling_steps: 25}}
  sampling_50: {eval: {sampling_steps: 50}}
