"""The weights of a pretrained encoder, which come from the Hugging Face Hub's cache, the hub, or a directory."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from edgecount.utils import InputError

logger = logging.getLogger(__name__)

ENCODER_DIRECTORY_VARIABLE = "EDGECOUNT_ENCODER_DIR"
_WEIGHTS_NAME = "model.safetensors"
_TIMEOUT_S = 15


def resolve_encoder_path(encoder: str) -> Path:
    """Return the weights file of `encoder`, a directory or a hub name.

    `EDGECOUNT_ENCODER_DIR` replaces a hub name. The network is used only if the file is not in the hub's cache.

    Raises:
        InputError: The directory has no weights file, or the download failed.
    """
    directory = encoder if Path(encoder).is_dir() else os.environ.get(ENCODER_DIRECTORY_VARIABLE)
    if directory:
        if not (path := Path(directory, _WEIGHTS_NAME).expanduser()).is_file():
            source = (
                "" if directory == encoder else f"{ENCODER_DIRECTORY_VARIABLE} must have the weights of {encoder}: "
            )
            raise InputError(f"{source}{path}: no such file")
        return path
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read at import
    import huggingface_hub

    try:
        if isinstance(cached_path := huggingface_hub.try_to_load_from_cache(encoder, _WEIGHTS_NAME), str):
            return Path(cached_path)
        # Without a network this fails at once, whereas the download would retry with back-off.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(encoder, _WEIGHTS_NAME), timeout=_TIMEOUT_S)
        logger.warning("Downloading the encoder %s from the Hugging Face Hub; later runs use the cached copy", encoder)
        return Path(huggingface_hub.hf_hub_download(encoder, _WEIGHTS_NAME))
    except Exception as error:  # the errors of the hub's HTTP and Xet clients have no narrower base class
        raise InputError(
            f"the encoder {encoder} is not cached, and its download failed ({type(error).__name__}). Run this command "
            f"once with a network, or set {ENCODER_DIRECTORY_VARIABLE} to a directory with its {_WEIGHTS_NAME}, or use "
            "a self-contained model file, which `edgecount export` writes on a machine with a network"
        ) from None


def load_encoder_weights(encoder: str, expected_sha256: str | None = None) -> dict[str, NDArray[Any]]:
    """Return the tensors of `encoder`, by name. See `resolve_encoder_path`.

    Raises:
        InputError: The file is not available, is damaged, or does not have `expected_sha256`.
    """
    import safetensors.numpy

    path = resolve_encoder_path(encoder)
    if expected_sha256 and (sha256 := compute_encoder_sha256(encoder)) != expected_sha256:
        raise InputError(
            f"{path}: damaged, or not the {encoder} that the model was trained with "
            f"(SHA-256 {sha256[:12]}, expected {expected_sha256[:12]}); delete or replace the file"
        )
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path}: not a safetensors file, or a damaged one: {error}") from None


def compute_encoder_sha256(encoder: str) -> str:
    """Return the hex digest of the weights file of `encoder`."""
    digest = hashlib.sha256()
    with resolve_encoder_path(encoder).open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
