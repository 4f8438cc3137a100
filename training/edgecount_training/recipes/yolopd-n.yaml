# YoloPd at a quarter of its width, on smaller crops, with an optimiser that needs fewer steps: for a CPU.
base: yolopd
network:
  width: 0.25
  local_attention: true
  margin_px: 192
crops:
  size_px: 320
  overlap_px: 64
  max_animal_px: 30
  crowd_exponent: 0.5
  hard_share: 0.1
augmentation:  # without strong downscaling, the network misses distant animals
  warp_share: 0.85
  zoom: 1.5
  shrink: 3.2
  stretch: 1.6
  blur_share: 0.2
  jpeg_share: 0.2
schedule:
  optimizer: muon
  epochs: 100
  batch: 8
  learning_rate: 0.003
  final_learning_rate: 0
  weight_decay: 0.05
  warmup_share: 0.03
