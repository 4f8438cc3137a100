# The shipped sheep model. Its card is docs/models.md.
base: unet-fast
network:
  widths: [32, 64, 96]
  decoder_convs: [2, 1]
  sigma: 0.2  # sheep in a flock touch
crops:
  size_px: 96
  max_animal_px: 30
  positive_share: 0.85
  crowd_exponent: 0.6
augmentation:  # the clips differ threefold in distance, and most were stretched from 16:9 to a square
  warp_share: 0.8
  zoom: 1.5
  shrink: 3.2
  stretch: 1.6
  light: 0.25
  blur_share: 0.25
  jpeg_share: 0.25
credit: >-
  Sheep imagery and labels: RIIS 2022, with boxes refined by C. Valiente Bermejo (public domain).
