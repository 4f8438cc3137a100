"""Reading labelled images, and comparing detections with their labels."""

import numpy as np

from edgecount.datasets import read_labelled_directory
from edgecount.evaluation import PointMatcher, compute_point_metrics, get_match_radius_px
from edgecount.structures import Detections


def read_labelled_images(directory):
    """Return the `LabelledImage`s of all splits of `directory`."""
    return [image for split in read_labelled_directory(directory).splits.values() for image in split]


def score_detections(detections_by_image, images, animal_px):
    """Return the point metrics against the labels of `images`, with the default match radius for `animal_px`."""
    labels_by_image = [image.labels for image in images]
    return compute_point_metrics(detections_by_image, labels_by_image, get_match_radius_px(animal_px))


def match_to_labels(detection_xy, label_xy, radius_px):
    """Match one image's detections to its labels, one to one, within `radius_px`.

    Returns:
        The (N,) mask of the true positives in `detection_xy`, and the (M, 2) coordinates of the unmatched labels.
    """
    matcher = PointMatcher([Detections.from_arrays(detection_xy)], [Detections.from_arrays(label_xy)], radius_px)
    label_indices = matcher.match()
    is_true_positive = label_indices >= 0
    return is_true_positive, np.delete(label_xy, label_indices[is_true_positive], axis=0)
