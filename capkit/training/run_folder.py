"""What a run writes as it goes: the model that it keeps, the first stage's model, the checkpoint and the logs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from capkit.config import CONFIG_FILE, WEIGHTS_FILE
from capkit.data.split_record import SPLITS_FILE
from capkit.models.captioner import Captioner
from capkit.models.storage import read_notes, read_tensors, save_model, write_tensors
from capkit.training.recipe import Recipe
from capkit.training.run_record import FEATURES_FILE, RECORD_FILE, read_record
from capkit.training.train_step import WeightAverage
from capkit.utils.display import printable
from capkit.utils.files import TEMPORARY_SUFFIX, atomic, write_json

CHECKPOINT_FILE = "checkpoint.safetensors"
LOG_FILE = "log.jsonl"
FIRST_STAGE_FOLDER = "xe"
START_FOLDER = "start"  # a copy of the bundled model, for a run that imitates it


def copy_model(source: Path, target: Path) -> None:
    """Copy a model's two files into another folder."""
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        with atomic(target / name) as temporary:
            temporary.write_bytes((source / name).read_bytes())


@dataclass(frozen=True)
class Snapshot:
    """How a run's model did at one step."""

    step: int  # 0 is the model that the run started from
    val_cider: float | None = None  # None when the set has too few val photos for a score
    captions: dict[str, str] = field(default_factory=dict)  # of a few photos, by name


class RunFolder:
    """Reads and writes a run's weights. Only the process that holds the run's lock may write."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def first_stage(self) -> "RunFolder":
        """The folder of the cross-entropy model from which SCST starts."""
        return RunFolder(self.path / FIRST_STAGE_FOLDER)

    def end_cross_entropy(self, epochs: int) -> None:
        """Record that this stage is over after so many epochs. The run is then one that was given no more."""
        record = read_record(self.path)
        assert record
        recipe = replace(record.recipe, xe=replace(record.recipe.xe, epochs=epochs))
        write_json(self.path / RECORD_FILE, replace(record, recipe=recipe))

    def remove_temporary_files(self) -> None:
        """Remove the half-written files of a process that was killed, and nothing else."""
        own = (CONFIG_FILE, WEIGHTS_FILE, CHECKPOINT_FILE, RECORD_FILE, SPLITS_FILE, LOG_FILE)
        for folder in (self.path, self.first_stage.path):
            for file in folder.glob(f".*{TEMPORARY_SUFFIX}"):
                name, _, process = file.stem[1:].rpartition(".")  # as `atomic` names them
                if name in (*own, f"{FEATURES_FILE}.partial") and process.isdigit():
                    file.unlink()

    @property
    def has_model(self) -> bool:
        return (self.path / WEIGHTS_FILE).is_file()

    @property
    def kept(self) -> Snapshot:
        """How the folder's model did. That is stored in the weights' own file, so that no crash can part the two."""
        return msgspec.convert(read_notes(self.path / WEIGHTS_FILE), Snapshot, strict=False)

    def offer(self, model: Captioner, result: Snapshot, precision: str, keep: str) -> bool:
        """Store the model, unless `keep` is "best" and a better one is stored. Return whether it was stored."""
        score_to_beat = self.kept.val_cider if self.has_model and keep == "best" else None
        notes = {"step": str(result.step)}
        if result.val_cider is not None:
            if score_to_beat is not None and result.val_cider < score_to_beat:
                return False
            notes["val_cider"] = repr(result.val_cider)
        save_model(model, self.path, precision, notes)
        return True

    def load_kept_weights(self, model: Captioner) -> None:
        model.load_state_dict(read_tensors(self.path / WEIGHTS_FILE))

    @property
    def saved_step(self) -> int:
        """The step after which the checkpoint was written, or 0."""
        file = self.path / CHECKPOINT_FILE
        return int(read_notes(file)["step"]) if file.is_file() else 0

    def _write_checkpoint(self, step: int, tensors: dict[str, Tensor]) -> None:
        on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        write_tensors(self.path / CHECKPOINT_FILE, on_host, {"step": str(step)})

    def save_checkpoint(
        self, step: int, model: Captioner, optimizer: torch.optim.Optimizer, average: WeightAverage
    ) -> None:
        """Store all that resuming needs. Rates and random numbers follow from the recipe and the step."""
        tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
        for index, moments in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in moments.items()}
        tensors |= {f"average/{name}": tensor for name, tensor in average.averages.items()}
        self._write_checkpoint(step, tensors)

    def load_checkpoint(self, model: Captioner, optimizer: torch.optim.Optimizer, average: WeightAverage) -> None:
        """Undo `save_checkpoint`. The optimiser keeps its own rates, which come from the recipe."""
        stored: dict[str, dict[str, Tensor]] = {"model": {}, "optimizer": {}, "average": {}}
        for key, tensor in read_tensors(self.path / CHECKPOINT_FILE).items():
            kind, _, name = key.partition("/")
            stored[kind][name] = tensor
        model.load_state_dict(stored["model"])

        moments: dict[int, dict[str, Tensor]] = {}
        for key, tensor in stored["optimizer"].items():
            index, _, name = key.partition("/")
            moments.setdefault(int(index), {})[name] = tensor.clone()
        optimizer.load_state_dict({"state": moments, "param_groups": optimizer.state_dict()["param_groups"]})

        for name, tensor in average.averages.items():
            tensor.copy_(stored["average"].get(name, stored["model"][name]))

    def lengthen(self, old: Recipe, new: Recipe, steps_per_epoch: int) -> None:
        """Make ready for a recipe with more epochs. `steps_per_epoch` is the first stage's."""
        if new.scst.epochs and not old.scst.epochs and self.has_model:
            # A run without SCST keeps no model for it to start from, apart from its own.
            copy_model(self.path, self.first_stage.path)

        old_steps = old.xe.epochs * steps_per_epoch
        if new.xe.epochs > old.xe.epochs and self.saved_step > old_steps:
            # SCST has begun. Cross-entropy goes on from its own model, with a fresh optimiser, and SCST is done again.
            weights = read_tensors(self.first_stage.path / WEIGHTS_FILE)
            self._write_checkpoint(old_steps, {f"model/{name}": tensor for name, tensor in weights.items()})

    def read_log(self) -> list[dict[str, Any]]:
        """Return the log's entries, but not a last one that a crash cut off."""
        path = self.path / LOG_FILE
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith(b"\n")]


class TrainingLogger:
    """Writes JSON lines, and the same metrics for TensorBoard.

    Entries after the step `resumed_after` will happen again, so it drops them first.
    """

    def __init__(self, folder: RunFolder, resumed_after: int) -> None:
        self.path = folder.path / LOG_FILE
        kept = [entry for entry in folder.read_log() if resumed_after and entry["step"] <= resumed_after]
        with atomic(self.path) as temporary:
            temporary.write_bytes("".join(json.dumps(entry) + "\n" for entry in kept).encode())
        self.board = SummaryWriter(folder.path / "tensorboard", purge_step=resumed_after + 1)

    def write(
        self, stage: str, step: int, epoch: int, metrics: Mapping[str, float], samples: Mapping[str, str] | None = None
    ) -> None:
        """Log some metrics, and perhaps captions by their photos' names."""
        entry: dict[str, Any] = {"stage": stage, "step": step, "epoch": epoch, **metrics}
        if samples:
            entry["samples"] = samples
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")

        for name, value in metrics.items():
            self.board.add_scalar(name if name == "val_cider" else f"{stage}/{name}", value, step)
        if samples:
            # The lines are indented, so that TensorBoard shows them as text and not as Markdown.
            lines = [printable(f"    {name}: {caption}") for name, caption in samples.items()]
            self.board.add_text("samples", "\n".join(lines), step)

    def close(self) -> None:
        self.board.close()
