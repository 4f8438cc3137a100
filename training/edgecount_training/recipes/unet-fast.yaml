# A small UNet that predicts a heat map with a peak at each animal. The fastest to train and to run.
network:
  kind: heatmap-unet
  widths: [32, 48, 64]
  encoder_convs: [1, 2, 2]
  decoder_convs: [1, 1]
  sigma: 0.38
crops:
  size_px: 128
  max_animal_px: 20
  positive_share: 0.8
  crowd_exponent: 0.4
  hard_share: 0.1
augmentation:
  warp_share: 0.4
  zoom: 1.3
  stretch: 1.15
  light: 0.2
  metering_share: 0.12
  blur_share: 0.05
  noise_share: 0.05
  sharpen_share: 0.2
  video_share: 0.05
  jpeg_share: 0.05
schedule:
  optimizer: muon
  epochs: 100
  batch: 32
  learning_rate: 0.006
  weight_decay: 0.05
