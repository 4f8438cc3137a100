"""Recognition of third-party PyTorch checkpoints by the strings in their pickle, which is never unpickled."""

import shlex
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

from edgecount.utils import InputError

_MAX_PICKLE_BYTES = 16_000_000

# The scripts are printed in double quotes, which every shell accepts, so they contain only single ones.
_TRACE_SCRIPT = (
    "import json,sys,onnx,torch; {setup}; "
    "torch.onnx.export(network.cpu().eval(), ({image},), sys.argv[2], opset_version=17, dynamo=False); "
    "proto=onnx.load(sys.argv[2]); "
    "onnx.helper.set_model_props(proto, {{key: json.dumps(value) for key, value in dict({metadata}).items()}}); "
    "onnx.save(proto, sys.argv[2])"
)
_WILDLIFE_SCRIPT = _TRACE_SCRIPT.format(
    setup="from PytorchWildlife.models.detection import NETWORK; "
    "model=NETWORK(weights=sys.argv[1]); network=model.model",
    image="torch.zeros(1,3,512,512)",
    metadata="classes=[name for _, name in sorted(model.CLASS_NAMES.items())], "
    "mean=list(model.img_mean), std=list(model.img_std)",
)
_OWL_D_SCRIPT = _TRACE_SCRIPT.format(
    setup="from animaloc import models; state=torch.load(sys.argv[1], map_location='cpu')['model_state_dict']; "
    "state={key.removeprefix('model.'): value for key, value in state.items()}; "
    "width=next(value.shape[-1] for key, value in state.items() if key.endswith('cls_token')); "
    "network=getattr(models, 'OWLD_' + {384: 'S', 768: 'B', 1024: 'L', 1280: 'H'}[width])(pretrained=False); "
    "network.load_state_dict(state)",
    image="torch.zeros(1,3,512,512)",
    metadata="classes=['animal']",
)
_DEEPFOREST_SCRIPT = _TRACE_SCRIPT.format(
    setup="from deepforest.main import deepforest; "
    "model=deepforest.load_from_checkpoint(sys.argv[1], map_location='cpu'); network=model.model",
    image="[torch.rand(3,model.config.patch_size,model.config.patch_size)]",
    metadata="classes=sorted(model.label_dict, key=model.label_dict.get)",
)
_RETINANET_SCRIPT = _TRACE_SCRIPT.format(
    setup="from torchvision.models.detection import NETWORK; state=torch.load(sys.argv[1], map_location='cpu'); "
    "state=state.get('model', state.get('state_dict', state.get('model_state_dict', state))); "
    "state={key.removeprefix('model.'): value for key, value in state.items()}; "
    "network=NETWORK(weights_backbone=None, num_classes=len(state['head.classification_head.cls_logits.bias'])//9); "
    "network.load_state_dict(state)",
    image="[torch.rand(3,400,400)]",
    metadata="",
)
_RF_DETR_SCRIPT = (
    "import shutil,sys,tempfile,rfdetr; directory=tempfile.mkdtemp(); "
    "shutil.move(rfdetr.from_checkpoint(sys.argv[1]).export(output_dir=directory), sys.argv[2])"
)


class _Framework(NamedTuple):
    name: str
    markers: tuple[str, ...]  # all occur in the pickle
    packages: str
    script: str  # takes the checkpoint and the ONNX file as arguments; empty for the `yolo` command
    network: str = ""  # replaces NETWORK in the script


_RETINANET_MARKER = "head.classification_head.cls_logits"
_GROUP_NORM_MARKER = "head.classification_head.conv.0.1.weight"
_FRAMEWORKS = (  # the first match applies
    _Framework("Ultralytics", ("ultralytics.nn.",), "ultralytics", ""),
    _Framework("RF-DETR", ("refpoint_embed", "class_embed"), "rfdetr[onnx]", _RF_DETR_SCRIPT),
    _Framework("HerdNet", ("loc_head.", "dla_up.", "cls_head."), "PytorchWildlife", _WILDLIFE_SCRIPT, "HerdNet"),
    _Framework("OWL-T", ("loc_head.", "multiscale_swin."), "PytorchWildlife", _WILDLIFE_SCRIPT, "OWLT"),
    _Framework("OWL-C", ("loc_head.", "dla_up."), "PytorchWildlife", _WILDLIFE_SCRIPT, "OWLC"),
    _Framework("OWL-D", ("fusion_blocks.", "model_state_dict"), "MegaDetector-Overhead", _OWL_D_SCRIPT),
    _Framework("DeepForest", (_RETINANET_MARKER, "label_dict"), "deepforest", _DEEPFOREST_SCRIPT),
    _Framework("RetinaNet", (_GROUP_NORM_MARKER,), "torchvision", _RETINANET_SCRIPT, "retinanet_resnet50_fpn_v2"),
    _Framework("RetinaNet", (_RETINANET_MARKER,), "torchvision", _RETINANET_SCRIPT, "retinanet_resnet50_fpn"),
)


def reject_foreign_checkpoint(path: Path) -> None:
    """Raise InputError, with the commands that convert it, if `path` is a checkpoint of a supported framework."""
    pickle_bytes = _read_pickle_bytes(path)
    if b"models.yolo" in pickle_bytes and b"ultralytics.nn." not in pickle_bytes:
        raise InputError(f"{path}: a YOLOv5 or YOLOv7 checkpoint, which is not supported; see docs/import.md")
    for framework in _FRAMEWORKS:
        if all(marker.encode() in pickle_bytes for marker in framework.markers):
            raise InputError(_format_instructions(framework, path))


def _read_pickle_bytes(path: Path) -> bytes:
    """Return the start of the pickle: a member of a ZIP archive or, before PyTorch 1.6, the file itself."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(next(filter(_is_pickle, archive.namelist()))) as member:
            return member.read(_MAX_PICKLE_BYTES)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, StopIteration):
        with path.open("rb") as file:
            return file.read(_MAX_PICKLE_BYTES)


def _is_pickle(member_name: str) -> bool:
    return member_name.endswith("data.pkl")


def _format_instructions(framework: _Framework, path: Path) -> str:
    source, target = (shlex.quote(str(name)) for name in (path, path.with_suffix(".onnx")))
    if framework.script:
        script = framework.script.replace("NETWORK", framework.network)
        command = f'python -c "{script}" {source} {target}'
        usage = "Then run:"
    else:
        command = f"yolo export model={source} format=onnx dynamic=True"
        usage = f"Then give --model {target}, or first fit its threshold and animal size on labelled images:"
    return (
        f"{path}: a checkpoint of {framework.name}, which edgecount does not load, because it can contain code.\n"
        f"Export it to ONNX where {framework.packages} and onnx are installed:\n  {command}\n{usage}\n"
        f"  edgecount import {target} --out model.onnx --data LABELLED_IMAGES"
    )
