import shutil

import pytest

from edgecount_training.api import training


@pytest.fixture
def data_directory(labelled_directory, tmp_path):
    return shutil.copytree(labelled_directory, tmp_path / "data")


@pytest.fixture
def skip_plots(monkeypatch):
    """Plotting takes a third of a short run. Request this after any fixture that trains a shared model."""
    monkeypatch.setattr(training, "plot_training_curves", lambda *_: None)
    monkeypatch.setattr(training, "plot_samples", lambda *_: None)
