# YoloPd as the paper trains it. It needs a GPU.
network:
  kind: yolopd
  maconv: true
  belan: true
  aelan: true
  margin_px: 64
crops:
  size_px: 640
  overlap_px: 128
  max_animal_px: 48  # so that the largest animals fit in the overlap
  positive_share: 0.8
augmentation:
  warp_share: 0.7
  turn: false
  zoom: 1.4
  light: 0.2
  blur_share: 0.05
  sharpen_share: 0.15
  jpeg_share: 0.05
schedule:
  optimizer: sgd
  epochs: 250
  batch: 16
  learning_rate: 0.01
  final_learning_rate: 0.0001
  weight_decay: 0.0005
  warmup_share: 0.012
