"""A tiny random encoder with the tensor names of DINOv2 on the hub."""

import numpy as np
from safetensors.numpy import save_file


def write_encoder(directory, block_count=2, width=64):
    rng = np.random.default_rng(0)
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 1 + 37**2, width),
        "embeddings.patch_embeddings.projection.weight": (width, 3, 14, 14),
        "embeddings.patch_embeddings.projection.bias": (width,),
    }
    norms = ["layernorm"]
    for prefix in (f"encoder.layer.{index}" for index in range(block_count)):
        norms += [f"{prefix}.norm1", f"{prefix}.norm2"]
        shapes |= {f"{prefix}.layer_scale{number}.lambda1": (width,) for number in (1, 2)}
        attention = [f"attention.attention.{name}" for name in ("query", "key", "value")]
        for layer in (*attention, "attention.output.dense", "mlp.fc1", "mlp.fc2"):
            shapes |= {f"{prefix}.{layer}.weight": (width, width), f"{prefix}.{layer}.bias": (width,)}
    weights = {key: rng.normal(0, 0.05, shape) for key, shape in shapes.items()}
    for prefix in norms:
        weights |= {f"{prefix}.weight": rng.normal(1, 0.05, width), f"{prefix}.bias": rng.normal(0, 0.05, width)}
    directory.mkdir(parents=True)
    save_file({key: array.astype(np.float32) for key, array in weights.items()}, directory / "model.safetensors")
    return directory
