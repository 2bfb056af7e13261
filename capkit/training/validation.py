"""Caption the validation photos with the model being trained."""

from collections.abc import Sequence

from capkit.data.store import FeatureStore
from capkit.data.vocabulary import Vocabulary
from capkit.decoding.search import read_captions, run_search
from capkit.models.captioner import Captioner
from capkit.runtime.eager import TorchRuntime
from capkit.runtime.modules import captioner_stages

_BATCH = 50


def caption_stored(model: Captioner, store: FeatureStore, names: Sequence[str], beam: int) -> list[str]:
    config, rows = model.config, store.rows(names)
    runtime = TorchRuntime(
        captioner_stages(model.eval(), beam).__getitem__, str(model.positions.device), "fp32", _BATCH
    )
    vocabulary, captions = Vocabulary(config.vocabulary), []
    for start in range(0, len(rows), _BATCH):
        runtime.give_features(store.read(rows[start : start + _BATCH]), config.sources)
        run_search(runtime, config.architecture.max_length)
        captions += [caption.text for caption in read_captions(runtime, vocabulary)]
    return captions
