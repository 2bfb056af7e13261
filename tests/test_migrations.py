"""Reading stored records of other format versions. tests/formats opens whole samples of each release."""

import json
from pathlib import Path

import pytest

from capkit.artifacts.manifest import EXPORT_FORMAT, Export, Manifest
from capkit.config import MODEL_FORMAT
from capkit.errors import CapkitError
from capkit.migrations import decode_stored
from tests.formats.samples import STORED


@pytest.mark.parametrize(("release", "takes_controls"), [("version_1", False), ("release_0_2_0", True)])
def test_an_older_export_is_read_as_todays(release, takes_controls):
    manifest = Export.read(STORED / release / "export").manifest
    assert (manifest.format_version, manifest.model.format_version) == (EXPORT_FORMAT, MODEL_FORMAT)
    assert {graphs.takes_controls for graphs in manifest.graphs.values()} == {takes_controls}


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"format_version": EXPORT_FORMAT + 1}, "Upgrade it"),
        ({"added_later": 0}, "does not know.*added_later.*upgrade"),
        ({"format_version": 0}, "damaged"),
        ({"format_version": "1"}, "damaged"),
        ({"graphs": []}, "damaged"),
        ({"graphs": {"fp32": {}}}, "damaged"),
        ({"model": {"format_version": "1"}}, "damaged"),
        ({"beam": 0}, "damaged"),
    ],
)
def test_a_newer_record_is_told_from_a_damaged_one(changes, phrase):
    stored = json.loads((STORED / "version_1/export/manifest.json").read_text())
    with pytest.raises(CapkitError, match=phrase):
        decode_stored(json.dumps(stored | changes), Manifest, "export", Path("manifest.json"))
