# The last stage of the shipped sheep model, for --init, with other terrain as negative images. Its card is docs/models.md.
base: sheep
crops:
  positive_share: 0.8
  hard_share: 0.15
schedule:
  learning_rate: 0.002
  validations: 12
credit: >-
  Empty ground: Naudé and Joubert 2019 (CC0), and Brighton Beach photos, copyright 2017 Piero Toffanin (BSD-2-Clause).
