import hashlib

import pytest
import torch

from builders import build_model_info
from edgecount.utils import InputError
from edgecount_training.checkpoint import Checkpoint, load_checkpoint, transfer_weights
from edgecount_training.migrations import format_legacy_settings, restore_legacy_recipe
from edgecount_training.models.registry import build_network
from edgecount_training.recipe import load_recipe


def hash_text(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@pytest.mark.parametrize("family", ["heatmap", "density", "boxes"])
def test_transfer_keeps_the_head_of_a_species_next_to_a_new_one(recipe_paths, family):
    recipe = load_recipe(recipe_paths[family])
    source = build_network(recipe, 1, 6, 1.0)
    heads = {name: weight for name, weight in source.named_parameters() if name.startswith("head_species")}
    for weight in heads.values():
        torch.nn.init.normal_(weight)
    network = build_network(recipe, 2, 6, 1.0)
    transfer_weights(
        Checkpoint(recipe, build_model_info(family, ("penguin",)), source), network, ("albatross", "Penguin")
    )
    assert heads and all(torch.equal(network.get_parameter(name).chunk(2)[1], weight) for name, weight in heads.items())


def test_loading_a_checkpoint_executes_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    torch.save({"format_version": 1, "weights": Payload()}, tmp_path / "best.pt")
    with pytest.raises(InputError, match="not a checkpoint that edgecount wrote"):
        load_checkpoint(tmp_path / "best.pt")
    assert not (tmp_path / "executed").exists()
    torch.save({"format_version": 99}, tmp_path / "best.pt")
    with pytest.raises(InputError, match="format 99 is newer"):
        load_checkpoint(tmp_path / "best.pt")


# The hashes were computed by commit 858f6bc, from `state_dict()` and from `repr`.
@pytest.mark.parametrize(
    "name, expected_weights_hash, expected_settings_hash",
    [
        ("unet-fast", "e234306ad4a7", "7aed7ae4d1fb"),
        ("heatmap-resnet18", "3584f97963f6", "ecc826e0b82e"),
        ("unet-resnet18", "e9d333b06469", "00e5c61b0f5d"),
        ("yolopd-n", "53d120b165d1", "8012953868f2"),
    ],
)
def test_weight_keys_and_legacy_settings_are_those_of_stored_checkpoints(
    name, expected_weights_hash, expected_settings_hash
):
    recipe = load_recipe(name)
    stored_values = recipe.model_dump(exclude={"network": {"local_attention"}})
    if name == "yolopd-n":  # its recipe has changed since that commit
        stored_values["network"]["margin_px"] = 32
        stored_values["crops"]["crowd_exponent"] = 0.0
        stored_values["augmentation"] = load_recipe("yolopd").augmentation.model_dump()
    stored_recipe = type(recipe).model_validate(stored_values)
    recipe = restore_legacy_recipe(recipe, stored_recipe)
    settings = format_legacy_settings(recipe, stored_recipe, {"minutes": 2.0, "seed": 1, "init": "penguin"})
    assert hash_text(settings) == expected_settings_hash
    with torch.device("meta"):
        network = build_network(stored_recipe, 1, 6, 1)
    shapes = [(key, tuple(tensor.shape)) for key, tensor in network.state_dict().items()]
    assert hash_text(str(shapes)) == expected_weights_hash
