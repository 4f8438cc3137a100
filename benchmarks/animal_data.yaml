# The training data of the general model. `seals` and `novel` test it, so they must never be listed here.
root: $EDGECOUNT_DATA
animal_px: 34
species: animal
general: true
credit: >-
  Qian et al. 2023 (CC0); RIIS 2022 and C. Valiente Bermejo (public domain); Santini et al., doi:10.1002/aqc.70111
  (MIT); Naudé and Joubert 2019 (CC0); DavidOut03/Sheep-Detector (MIT); D. Baldwin and OpenDroneMap (CC0);
  Carlocktography (Unlicense).
sets:
  - {directory: penguins, weight: 4, positive_share: 0.6}
  - {directory: sheep, weight: 13}
  - {directory: elephant-seals, weight: 14, unlabelled_borders: true}
  - {directory: harbor-seals, weight: 12, unlabelled_borders: true}
  - {directory: flights/thermal-sheep, weight: 5, positive_share: 0.6, holdout: []}
  - directory: elephants
    weight: 8
    positive_share: 0.3
    holdout: []
    animal_m: 2.6
    gsd_cm: {0bcb*: 5.2, 1f2b*: 5.5, 8f30*: 8.5}
  - directory: elephants-more
    weight: 9
    positive_share: 0.3
    holdout: []
    animal_m: 2.6
    gsd_cm: {00f4*: 12.1, 0af7*: 4.4, 4808*: 9.6, 878f*: 4.0, fcea*: 4.1}
  - {directory: empty, weight: 20, background: true, holdout: []}
  - {directory: flights/brighton-beach, weight: 0, background: true}
