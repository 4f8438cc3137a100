# A heat map on the first three stages of an ImageNet ResNet18. The most accurate, and a teacher for unet-fast.
network:
  kind: pretrained-heatmap
  encoder: resnet18.a1_in1k
  decoder_widths: [96, 64, 32]
  sigma: 0.38
crops:
  size_px: 128
  max_animal_px: 20
  positive_share: 0.85
  crowd_exponent: 0.5
  hard_share: 0.05
augmentation:
  warp_share: 0.4
  zoom: 1.3
  stretch: 1.15
  light: 0.2
  blur_share: 0.05
  sharpen_share: 0.15
  jpeg_share: 0.1
  splice_share: 0.1
schedule:
  optimizer: muon
  epochs: 60
  batch: 32
  learning_rate: 0.002
  weight_decay: 0.05
