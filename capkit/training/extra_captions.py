"""Read --extra-captions: a caption file whose photos are not at hand."""

import logging
from pathlib import Path

from capkit.data.dataset import Dataset
from capkit.data.discovery import read_captions
from capkit.errors import CapkitError, report_together
from capkit.training.text_bank import held_out_texts, normalised

log = logging.getLogger(__name__)


def read_extra_captions(path: Path, dataset: Dataset) -> list[list[str]]:
    """Return the captions of each absent photo, without any that would give away a val or test photo's caption."""
    _, contents = read_captions(path, None)
    report_together(contents.problems + contents.skipped)
    held_out = held_out_texts(dataset)
    photos = sorted(contents.photos.values(), key=lambda photo: photo.name)
    groups = [[text for text in photo.captions if normalised(text) not in held_out] for photo in photos]
    groups = [group for group in groups if group]
    if not groups:
        raise CapkitError(f"{path} has no captions but those of val and test photos. Leave out --extra-captions.")

    kept = sum(len(group) for group in groups)
    left_out = sum(len(photo.captions) for photo in photos) - kept
    log.info("Read %d extra captions of %d absent photos from %s.", kept, len(groups), path)
    if left_out:
        log.info("Leaving out %d more, which are also captions of val or test photos.", left_out)
    return groups
