"""Fine-tune the bundled model on 100 photos in which one thing has a made-up name, and see what it learns and keeps.

The photos are DATASET's val photos, which the bundled model must not have trained on. STORE holds their features.
Twenty of the hundred show the thing. The tuned model then captions other photos of it, and photos of other things.
"""

import argparse
import json
import logging
import random
import re
import tempfile
import time
from pathlib import Path

import capkit
from capkit.data.dataset import read_dataset
from capkit.data.photo import Photo
from capkit.data.store import FeatureStore
from capkit.evaluation.tables import Table, as_markdown
from capkit.metrics.scores import cider

NEW_WORD = "zorblax"
_PHOTOS = 100
_PHOTOS_OF_THE_THING = 20
_LEAST_MENTIONS = 4  # a photo shows the thing if so many of its five captions name it
_OTHER_PHOTOS = 400


def caption_with(model: Path | None, photos: list[Photo], store: FeatureStore) -> list[str]:
    """Caption photos from their stored features. None is the bundled model."""
    loaded = capkit.load(model, "torch", features_only=True)
    return [caption.text for caption in loaded.caption(store[photo.name] for photo in photos)]


def trial(photos: list[Photo], store: FeatureStore, thing: str, captions_each: int, settings: list[str]) -> list[str]:
    """Teach the new word in place of `thing`, and return a row of the table."""
    pattern = re.compile(rf"\b{thing}(e?s)?\b", re.IGNORECASE)
    mentions = {photo.name: sum(bool(pattern.search(text)) for text in photo.captions) for photo in photos}
    shuffled = random.Random(thing).sample(photos, len(photos))
    with_thing = [photo for photo in shuffled if mentions[photo.name] >= _LEAST_MENTIONS]
    without = [photo for photo in shuffled if not mentions[photo.name]]
    taught = with_thing[:_PHOTOS_OF_THE_THING] + without[: _PHOTOS - _PHOTOS_OF_THE_THING]
    unseen = with_thing[_PHOTOS_OF_THE_THING:]
    others = without[-_OTHER_PHOTOS:]

    records = []
    for photo in taught:
        texts = sorted(photo.captions, key=lambda text: not pattern.search(text))[:captions_each]
        records += [{"image": photo.name, "caption": pattern.sub(NEW_WORD, text)} for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "captions.json"
        file.write_text(json.dumps(records))
        start = time.process_time()
        run = capkit.train(file, Path(folder) / "run", features=store.path, settings=settings).folder
        seconds = time.process_time() - start
        of_thing = caption_with(run, unseen, store)
        of_others = caption_with(run, others, store)

    references = [photo.captions for photo in others]
    return [
        thing,
        str(captions_each),
        f"{sum(NEW_WORD in text for text in of_thing)} of {len(unseen)}",
        f"{sum(NEW_WORD in text for text in of_others)} of {len(others)}",
        f"{cider(caption_with(None, others, store), references):.1f}",
        f"{cider(of_others, references):.1f}",
        f"{seconds:.0f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("store", type=Path)
    parser.add_argument("--things", nargs="+", default=["dog", "bus", "horse"])
    parser.add_argument("--captions", type=int, nargs="+", default=[1, 5], help="how many each photo keeps")
    parser.add_argument("--set", action="append", default=[], help="a setting of the runs, as for `capkit train`")
    options = parser.parse_args()
    logging.getLogger("capkit").setLevel(logging.WARNING)
    photos = read_dataset(options.dataset).split("val")
    store = FeatureStore(options.store)
    rows = [trial(photos, store, thing, count, options.set) for thing in options.things for count in options.captions]
    headers = ["Renamed", "Captions a photo", "Its photos", "Other photos", "CIDEr before", "After", "CPU time"]
    print(as_markdown(Table(headers, rows, number_columns=range(1, 7))))


if __name__ == "__main__":
    main()
