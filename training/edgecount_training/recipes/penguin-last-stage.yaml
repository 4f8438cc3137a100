# The last stage of the shipped penguin model, for --init with no teacher. Weaker augmentation lets its scores converge.
base: penguin
augmentation:
  warp_share: 0.2
  light: 0.1
  metering_share: 0.04
  blur_share: 0.03
  noise_share: 0.02
  sharpen_share: 0.15
  video_share: 0.03
  jpeg_share: 0.1
  splice_share: 0.1
schedule:
  learning_rate: 0.0006
  validations: 6
