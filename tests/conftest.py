import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from builders import TINY_RECIPES, write_labelled_colonies
from edgecount.simulation import generate_colony

if "PYTEST_XDIST_WORKER" in os.environ:  # torch's threads spin while they wait, and would starve the other workers
    os.environ["OMP_NUM_THREADS"] = "1"

# So that `pytest -m gpu`, and the runtime's tests, run on an aircraft that has no torch.
collect_ignore = [] if find_spec("torch") else ["training", "export", "inference/test_tensorrt_builder.py"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One xdist worker runs all the tests that share trained models, and one runs all the other tests of a file."""
    for item in items:
        needs_training = "train_model" in item.fixturenames
        group = "trained" if needs_training else f"{item.path.parent.name}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
        family = item.callspec.params.get("family") if hasattr(item, "callspec") else None
        if needs_training and family in ("density", "boxes"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def real_data_directory():
    if not os.environ.get("EDGECOUNT_DATA"):
        pytest.skip("EDGECOUNT_DATA does not name the directory of real data")
    return Path(os.environ["EDGECOUNT_DATA"])


@pytest.fixture(scope="session")
def colony():
    """A generated image, and the true centres of its birds."""
    return generate_colony((1000, 700), seed=1)


@pytest.fixture(scope="session")
def labelled_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labelled")
    write_labelled_colonies(directory / "train", seeds=range(4))
    write_labelled_colonies(directory / "val", seeds=range(10, 12))
    return directory


@pytest.fixture(scope="session")
def recipe_paths(tmp_path_factory):
    """The path of a small recipe for each model family."""
    directory = tmp_path_factory.mktemp("recipes")
    for family, text in TINY_RECIPES.items():
        (directory / f"{family}.yaml").write_text(text)
    return {family: directory / f"{family}.yaml" for family in TINY_RECIPES}


@pytest.fixture(scope="session")
def train_model(tmp_path_factory, labelled_directory, recipe_paths):
    """A function that trains a family's small recipe on first use, and returns the result."""
    from edgecount_training import train

    @cache
    def train_family(family):
        return train(recipe_paths[family], labelled_directory, tmp_path_factory.mktemp(family), device="cpu")

    return train_family


@pytest.fixture
def run_cli(capsys):
    """A function that runs the command in this process, and returns its exit status, stdout and stderr."""
    from edgecount.cli import main

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run_command
