"""Images of coloured discs on noise, as animals that random features can tell apart."""

import cv2
import numpy as np

from builders import write_image
from edgecount.structures import Detections

ANIMAL_PX = 24
COLOURS = {"blue": (30, 60, 230), "red": (230, 40, 30), "rock": (230, 220, 60)}
SPECIES = ("blue", "red")


def generate_discs(seed, names=("red", "red", "blue", "blue", "rock"), side_px=144):
    """Return the pixels, and the discs as labels whose species index `COLOURS`."""
    rng = np.random.default_rng(seed)
    pixels = rng.normal((70, 110, 70), 6, (side_px, side_px, 3)).astype(np.uint8)
    cell_count = side_px // 48
    cells = np.column_stack(np.divmod(rng.permutation(cell_count**2)[: len(names)], cell_count))
    xy = cells * 48 + 24 + rng.integers(-7, 8, cells.shape)
    for centre_xy, name in zip(xy.tolist(), names, strict=True):
        cv2.circle(pixels, centre_xy, ANIMAL_PX // 2 - 2, COLOURS[name], -1)
    species = [list(COLOURS).index(name) for name in names]
    return pixels, Detections.from_arrays(xy + 0.5, species=species, wh=ANIMAL_PX)


def write_labelled_discs(directory, seeds, **options):
    """Write an image for each seed, and a table with the boxes of `SPECIES`. Rocks have no label."""
    rows = ["image,x,y,w,h,species"]
    for seed in seeds:
        pixels, discs = generate_discs(seed, **options)
        name = write_image(directory / f"site{seed}.png", pixels).name
        for (x, y), species in zip(discs.xy, discs.species, strict=True):
            if species < len(SPECIES):
                rows.append(f"{name},{x},{y},{ANIMAL_PX},{ANIMAL_PX},{SPECIES[species]}")
    (directory / "boxes.csv").write_text("\n".join(rows))
    return directory
