# The density paper's UNet on an ImageNet EfficientNet-B5. It needs a GPU to train.
base: unet-resnet18
network:
  encoder: efficientnet_b5.sw_in12k_ft_in1k
  decoder_widths: [256, 128, 64, 32]
  # Its squeeze-and-excitation blocks pool over the whole tile, so tiles keep the size of the crops.
  fixed_tile: true
  margin_px: 64
crops:
  size_px: 512
  max_animal_px: 32
schedule:
  epochs: 150
  batch: 8
  learning_rate: 0.001
