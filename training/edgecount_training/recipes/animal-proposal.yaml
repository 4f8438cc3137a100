# The proposal stage of the general model. Train it with the main stage as its --teacher.
base: unet-fast
network:
  widths: [32, 64, 96]
  decoder_convs: [1]
  sigma: 0.3
crops:
  size_px: 160
  max_animal_px: 16
  positive_share: 0.7
  crowd_exponent: 0
  hard_share: 0.2
augmentation:
  warp_share: 0.9
  zoom: 1.55
  stretch: 1.3
  light: 0.2
  metering_share: 0.08
  blur_share: 0
  noise_share: 0
  sharpen_share: 0
  video_share: 0
  jpeg_share: 0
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
  epochs: 30
  batch: 24
  learning_rate: 0.005
