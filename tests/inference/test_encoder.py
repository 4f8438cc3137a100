import huggingface_hub.constants
import pytest

from edgecount.inference import compute_encoder_sha256, load_encoder_weights
from edgecount.utils import InputError
from encoders import write_encoder


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """An empty hub cache and no network. The list has the attempted downloads."""
    downloads = []

    def fail_download(name, *_, **__):
        downloads.append(name)
        raise ConnectionError

    monkeypatch.delenv("EDGECOUNT_ENCODER_DIR", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", fail_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    return downloads


def test_cached_encoder_is_used_without_a_request(tmp_path, downloads):
    repository = tmp_path / "hub/models--owner--encoder"
    write_encoder(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    assert "layernorm.weight" in load_encoder_weights("owner/encoder") and not downloads


def test_failed_download_names_the_remedies(downloads):
    with pytest.raises(InputError, match=r"owner/encoder is not cached.*EDGECOUNT_ENCODER_DIR.*edgecount export"):
        load_encoder_weights("owner/encoder")
    assert len(downloads) == 1


def test_directory_variable_replaces_the_hub(tmp_path, downloads, monkeypatch):
    monkeypatch.setenv("EDGECOUNT_ENCODER_DIR", str(tmp_path / "encoder"))
    with pytest.raises(InputError, match=r"EDGECOUNT_ENCODER_DIR.*model\.safetensors: no such file"):
        load_encoder_weights("owner/encoder")
    write_encoder(tmp_path / "encoder")
    assert "layernorm.weight" in load_encoder_weights("owner/encoder") and not downloads


def test_damaged_encoder_is_refused(tmp_path):
    encoder = str(write_encoder(tmp_path / "encoder"))
    sha256 = compute_encoder_sha256(encoder)
    path = tmp_path / "encoder/model.safetensors"
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match=f"expected {sha256[:12]}"):
        load_encoder_weights(encoder, sha256)
    with pytest.raises(InputError, match="not a safetensors file"):
        load_encoder_weights(encoder)
