import shutil
from types import SimpleNamespace

import pytest

import edgecount
from builders import write_image, write_labelled_colonies
from edgecount.datasets import read_labelled_directory
from edgecount.inference import load_model, resolve_model_path
from edgecount_training import distil


def test_student_trains_on_unlabelled_photos_and_is_scored_on_the_labels(tmp_path, colony, monkeypatch):
    write_labelled_colonies(tmp_path / "photos/labelled", seeds=[0])
    write_image(tmp_path / "photos/other.png", colony[0])
    trained_images = []

    def copy_penguin(recipe, data, out, **_):
        trained_images.extend(read_labelled_directory(data).splits[None])
        out.mkdir(parents=True)
        checkpoint = shutil.copy(resolve_model_path("penguin", ".pt"), out / "best.pt")
        model = shutil.copy(resolve_model_path("penguin"), out / "model.onnx")
        return SimpleNamespace(checkpoint=checkpoint, model=model, info=load_model(model).info)

    monkeypatch.setattr("edgecount_training.api.distillation.train", copy_penguin)
    arguments = resolve_model_path("penguin"), tmp_path / "photos", tmp_path / "photos/labelled", tmp_path / "out"
    result = distil(*arguments)

    (image,) = trained_images
    assert image.path.name == "other.png" and len(image.labels) == pytest.approx(len(colony[1]), rel=0.1)
    info = load_model(result.model).info
    assert list(info.validation) == ["fp32"] and info.validation["fp32"]["images"] == 1
    assert info.parent_sha256 == load_model("penguin").sha256
    with pytest.raises(edgecount.InputError, match="already holds a trained model"):
        distil(*arguments)
