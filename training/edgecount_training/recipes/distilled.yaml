# The small model of `adapt --distil`. Its labels come from the adapted model, and its weights from `animal`'s proposal
# network. A small network needs many negatives, so half of the crops are background, and most of those are hard.
base: unet-fast
network:
  sigma: 0.3
crops:
  size_px: 96
  max_animal_px: 20
  positive_share: 0.5
  hard_share: 0.3
augmentation:
  warp_share: 0.7
  zoom: 1.4
schedule:
  learning_rate: 0.004
