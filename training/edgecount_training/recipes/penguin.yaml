# The shipped penguin model, for --teacher. Its card is docs/models.md.
base: unet-fast
network:  # two thirds of unet-fast's inference time; distillation recovers the lost accuracy
  widths: [24, 48, 64]
  encoder_convs: [1, 1, 2]
  decoder_convs: [1]
crops:
  crowd_exponent: 0.5
augmentation:  # frames have been resampled and compressed once more than these tiles, and mosaics have seams
  jpeg_share: 0.2
  splice_share: 0.2
schedule:
  epochs: 250
  validations: 10
animal_m: 0.3  # the tiles have no GSD; 5 cm per pixel is assumed
credit: >-
  Penguin imagery and labels: Qian, Humphries, Trathan, Lowther and Donovan 2023,
  zenodo.org/record/7702635 (CC0). Empty ground: Naudé and Joubert 2019 (CC0), and RIIS 2022 (public domain).
