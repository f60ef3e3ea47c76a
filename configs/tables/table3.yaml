# The paper's Table 3, on COCO. Each row holds its changes to the base, and is a config too: table3/no_gfm.
# `paper` has the scores as they are printed there. Its CS is our clip_score.
base: coco
rows:
  # From the baseline up. The baseline is DF-GAN's architecture at the base's width, schedule and text encoder.
  baseline:
    paper: {fid: 19.32, clip_score: 0.278}
    model: {global_fusion: []}
    towers: &no_tower_heads {clip: {weight: 0}, dino: null}
    pixels: {}
    train: {clip_weight: 0}
  hfblock:
    paper: {fid: 11.52, clip_score: 0.314}
    towers: *no_tower_heads
    pixels: {}
    train: {clip_weight: 0}
  semantic_loss:
    paper: {fid: 8.98, clip_score: 0.329}
    towers: *no_tower_heads
    pixels: {}
  clip_only:
    paper: {fid: 5.94, clip_score: 0.322}
    towers: {dino: null}
  tiger: # which the table repeats as adapters (A, B), CLIP (2, 5, 9) and DINO (1, 5, 9)
    paper: {fid: 5.48, clip_score: 0.348}

  no_gfm:
    paper: {fid: 9.74, clip_score: 0.302}
    model: {global_fusion: []}
  gfm_no_local:
    paper: {fid: 8.91, clip_score: 0.326}
    model: {global_fusion: [dilated, mix]}
  gfm_no_mix:
    paper: {fid: 6.24, clip_score: 0.331}
    model: {global_fusion: [local, dilated]}
  gfm_no_dilated:
    paper: {fid: 7.59, clip_score: 0.329}
    model: {global_fusion: [local, mix]}
  gfm_dilated_only:
    paper: {fid: 7.72, clip_score: 0.318}
    model: {global_fusion: [dilated]}

  # The paper gives no scores for these two.
  deep_fusions_1:
    model: {deep_fusions: 1}
  deep_fusions_3:
    model: {deep_fusions: 3}

  adapters_aa:
    paper: {fid: 5.96, clip_score: 0.333}
    towers: {dino: {adapter: A}}
  adapters_bb:
    paper: {fid: 6.84, clip_score: 0.329}
    towers: {clip: {adapter: B}}
  adapters_ba:
    paper: {fid: 7.94, clip_score: 0.308}
    towers: {clip: {adapter: B}, dino: {adapter: A}}

  clip_2_5:
    paper: {fid: 6.85, clip_score: 0.335}
    towers: {clip: {layers: [2, 5]}}
  clip_1_5_9:
    paper: {fid: 10.42, clip_score: 0.336}
    towers: {clip: {layers: [1, 5, 9]}}
  clip_2_5_9_12:
    paper: {fid: 7.96, clip_score: 0.321}
    towers: {clip: {layers: [2, 5, 9, 12]}}
  dino_1_5:
    paper: {fid: 11.40, clip_score: 0.311}
    towers: {dino: {layers: [1, 5]}}
  dino_2_5:
    paper: {fid: 9.47, clip_score: 0.328}
    towers: {dino: {layers: [2, 5]}}
  dino_1_5_9_12:
    paper: {fid: 13.97, clip_score: 0.319}
    towers: {dino: {layers: [1, 5, 9, 12]}}
