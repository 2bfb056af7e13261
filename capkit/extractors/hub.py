"""Find pretrained weights, in a folder or on the Hugging Face Hub, and load them without running code from them.

The network is used only for a file that this machine lacks, with the user's consent, and after saying so.
"""

import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors

from capkit.errors import CapkitError
from capkit.extractors.partial_download import NoSuchPartError, download_tensors
from capkit.registry import require_consent
from capkit.utils.files import decode_json, wait_for_lock

log = logging.getLogger(__name__)

# The files in which transformers looks for weights. The last two list the shards of a large model.
_WEIGHT_FILES = (
    "model.safetensors",
    "pytorch_model.bin",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
)
# A model refuses any weights but those it was trained on, so the default checkpoints must not follow new commits.
_REVISIONS = {
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
}
_hub_mode_lock = threading.Lock()  # the client's offline mode is one flag for the whole process


def local_path(checkpoint: str) -> Path:
    """Return a checkpoint as a path that may be looked at. On Windows, merely looking at a share contacts its host."""
    if checkpoint.replace("\\", "/").startswith(("//", "/??/")):
        require_consent(checkpoint)
    return Path(checkpoint)


@contextmanager
def _hub_offline() -> Iterator[None]:
    """Make the hub's client refuse every request.

    `local_files_only` is not enough: a checkpoint's config can name other repositories, which transformers looks up.
    """
    with _hub_mode_lock:
        was_offline = huggingface_hub.constants.HF_HUB_OFFLINE
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        try:
            yield
        finally:
            huggingface_hub.constants.HF_HUB_OFFLINE = was_offline


def _cached_file(repository: str, file: str) -> Path | None:
    """Return the hub cache's copy of a file, if it has one. The hub is not asked, so offline runs do not wait."""
    try:
        found = huggingface_hub.try_to_load_from_cache(repository, file, revision=_REVISIONS.get(repository))
    except ValueError:  # no repository can have this name
        return None
    return Path(found) if isinstance(found, str) else None


@contextmanager
def _downloading(repository: str, what: str) -> Iterator[None]:
    """Announce a download that the user has consented to, and explain it if the block fails."""
    require_consent(repository)
    log.info("Downloading %s of %s from the Hugging Face Hub.", what, repository)
    try:
        with _hub_mode_lock:
            yield
    except CapkitError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise CapkitError(
            f"Cannot get {repository} from the Hugging Face Hub ({type(error).__name__}), and it is not a folder. "
            "Check the connection and that HF_HOME is writable, or give a copy's folder with --weights."
        ) from error


def _download(repository: str, file: str) -> Path:
    with _downloading(repository, file):
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=_REVISIONS.get(repository)))


def local_folder(checkpoint: str) -> Path | None:
    """Return the folder that holds a checkpoint's config on this machine, or None. Nothing is downloaded."""
    folder = local_path(checkpoint)
    config_file = folder / "config.json" if folder.is_dir() else _cached_file(checkpoint, "config.json")
    return config_file.parent if config_file and config_file.is_file() else None


def checkpoint_file(checkpoint: str, file: str) -> Path:
    """Return one file of a checkpoint, which is a folder or a hub name. It is downloaded if need be."""
    folder = local_path(checkpoint)
    if folder.is_dir():
        if not (folder / file).is_file():
            raise CapkitError(f"{folder} has no {file}. Give a checkpoint's folder with --weights.")
        return folder / file
    if folder.is_absolute():
        raise CapkitError(f"There is no folder at {folder}. Give the checkpoint's folder with --weights.")
    return _cached_file(checkpoint, file) or _download(checkpoint, file)


def _has_weights(folder: Path) -> bool:
    """Whether a folder of the hub's cache holds a model's weights, with every shard."""
    for name in _WEIGHT_FILES:
        file = folder / name
        if not file.is_file():
            continue
        if file.suffix != ".json":
            return True
        shards = decode_json(file.read_bytes())["weight_map"].values()
        return all((folder / shard).is_file() for shard in shards)
    return False


def _folder_with_part(checkpoint: str, folder: Path, part: str) -> Path:
    """Return a folder that has a checkpoint's config, and the weights of its submodule `part` if they can be had.

    `folder` has the config. Unless it also has all the weights, those of the part are downloaded on their own. They
    go beside the repository's snapshots, so that they are copied and deleted with the rest of it.
    """
    if Path(checkpoint).is_dir() or _has_weights(folder):
        return folder
    commit = folder.name
    own_folder = folder.parents[1] / "capkit" / commit / part
    if _has_weights(own_folder):
        return own_folder
    with _downloading(checkpoint, f"the {part.replace('_', ' ')}"):
        own_folder.mkdir(parents=True, exist_ok=True)
        with wait_for_lock(own_folder / ".lock"):
            if _has_weights(own_folder):  # another process was quicker
                return own_folder
            shutil.copyfile(folder / "config.json", own_folder / "config.json")
            url = huggingface_hub.hf_hub_url(checkpoint, _WEIGHT_FILES[0], revision=commit)
            try:
                download_tensors(url, f"{part}.", own_folder / _WEIGHT_FILES[0])
            except NoSuchPartError:
                return folder
    return own_folder


def _from_pretrained(model_class: Any, checkpoint: str, folder: Path, options: dict[str, Any]) -> Any:
    """Load a model with transformers, from `folder` if its weights are there, and else from that commit on the hub."""
    options = options | {"dtype": "float32", "output_loading_info": True, "trust_remote_code": False}
    if Path(checkpoint).is_dir() or _has_weights(folder):
        with _hub_offline():
            model, report = model_class.from_pretrained(folder, local_files_only=True, **options)
    else:
        require_consent(checkpoint)
        log.info("Downloading the weights of %s from the Hugging Face Hub.", checkpoint)
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # it would ask the hub to convert old files
        with _hub_mode_lock:
            model, report = model_class.from_pretrained(checkpoint, revision=folder.name, **options)
    if report["missing_keys"]:
        raise ValueError(f"it lacks {min(report['missing_keys'])}")
    return model


@contextmanager
def naming_a_bad_checkpoint(checkpoint: str) -> Iterator[None]:
    """Turn whatever goes wrong while the block loads a checkpoint into a CapkitError."""
    try:
        yield
    except (CapkitError, ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:  # transformers and safetensors share no error class
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).strip().partition("\n")[0]
        raise CapkitError(f"Cannot load {checkpoint}: {cause}") from error


def load_pretrained(checkpoint: str, classes: Mapping[str, str], attention: str = "sdpa") -> Any:
    """Load a checkpoint with transformers, in float32, frozen and in evaluation mode.

    `classes` names the transformers class to load for each family of model that will do, such as
    `{"resnet": "ResNetModel"}`. `attention` is transformers' attention implementation. It is always given, since the
    checkpoint's config could otherwise choose one that is code from the hub.
    """
    config_file = checkpoint_file(checkpoint, "config.json")
    import transformers

    transformers.logging.set_verbosity_error()  # it would list the other tower's weights as unused
    transformers.logging.disable_progress_bar()
    with naming_a_bad_checkpoint(checkpoint):
        config = decode_json(config_file.read_bytes())
        family = config.get("model_type", "timm").partition("_")[0]
        if family not in classes:
            raise ValueError(f"it is a {family} model, and not {' or '.join(classes)}")
        options: dict[str, Any] = {"attn_implementation": attention}
        if family == "clip" and "projection_dim" in config:  # each tower's own setting is often a wrong default
            options["projection_dim"] = config["projection_dim"]
        model = _from_pretrained(getattr(transformers, classes[family]), checkpoint, config_file.parent, options)
    return model.eval().requires_grad_(False)


def read_arrays(
    checkpoint: str, classes: Mapping[str, str], part: str, rename: Callable[[str], str | None]
) -> dict[str, np.ndarray]:
    """Return the weights of a checkpoint's submodule `part` in float32, under the names that `rename` gives them.

    Those for which it gives None are left out. A float32 safetensors file, as the default checkpoints are, is read
    without torch. Shards, pickles and other types go through `load_pretrained`, which takes `classes`.
    """
    folder = _folder_with_part(checkpoint, checkpoint_file(checkpoint, "config.json").parent, part)
    file = folder / _WEIGHT_FILES[0]
    if not file.is_file() and checkpoint in _REVISIONS:  # a mirror of the hub need not serve parts of a file
        file = checkpoint_file(checkpoint, file.name)
    if file.is_file():
        with safetensors.safe_open(file, "numpy") as stored:
            new_names = {name: new_name for name in stored.keys() if (new_name := rename(name))}  # noqa: SIM118
            if all(stored.get_slice(name).get_dtype() == "F32" for name in new_names):
                return {new_name: stored.get_tensor(name) for name, new_name in new_names.items()}
    tensors = load_pretrained(str(folder) if _has_weights(folder) else checkpoint, classes).state_dict()
    return {new_name: tensor.numpy() for name, tensor in tensors.items() if (new_name := rename(name))}
