# The main stage of the general model: a heat map on DINOv2-S with low-rank updates. It needs a GPU.
network:
  kind: vit-heatmap
  encoder: facebook/dinov2-small
  blocks: [6, 12]
  lora_rank: 8
  decoder_widths: [128, 48, 24]
  sigma: 0.25
crops:
  size_px: 336
  max_animal_px: 36
  positive_share: 0.7
  hard_share: 0.2
  grid_sizes: [1, 1, 2, 3, 3, 4]  # a two-stage model runs on small windows
augmentation:
  warp_share: 0.9
  zoom: 1.55
  stretch: 1.3
  light: 0.2
  metering_share: 0.08
  splice_share: 0.2
  clutter_share: 0.11
  paste_share: 0.7
  rendered_share: 0.7
  distractor_share: 0.7
  hue_share: 0.18
  grey_share: 0.08
  invert_share: 0.06
  camera_share: 1
schedule:
  optimizer: adamw
  epochs: 10
  batch: 24
  learning_rate: 0.001
  weight_decay: 0.05
