# The density paper's UNet on an ImageNet ResNet18: constant σ, RMSE loss, count by integral.
network:
  kind: density-unet
  encoder: resnet18.a1_in1k
  decoder_widths: [128, 64, 32, 16]
  sigma: 0.6
crops:
  size_px: 192
  max_animal_px: 20
  positive_share: 0.75
  crowd_exponent: 0.3
augmentation:
  warp_share: 0.3
  zoom: 1.3
  light: 0.15
  blur_share: 0.05
  sharpen_share: 0.15
  jpeg_share: 0.05
schedule:
  optimizer: adamw
  epochs: 40
  batch: 8
  learning_rate: 0.001
  weight_decay: 0.05
