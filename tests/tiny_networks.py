"""Checkpoints of the real architectures, with seeded random weights and as small as they come."""

import tokenizers
import torch
import transformers
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from tests.support import COLOURS

_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_WORDS = ("<unk>", "</s>", "a", "the", "square", "box", "grey", "ball", *COLOURS)


def write_contrastive(folder, family):
    """Both towers, and a tokenizer."""
    torch.manual_seed(0)
    ids = {"eos_token_id": 1, "bos_token_id": 0, "pad_token_id": 1}
    text = _TOWER | {"vocab_size": len(_WORDS), "max_position_embeddings": 8} | ids
    towers = {"text_config": text, "vision_config": _TOWER | {"image_size": 32, "patch_size": 4}}
    if family == "clip":
        transformers.CLIPModel(transformers.CLIPConfig(**towers, projection_dim=24)).save_pretrained(folder)
    else:
        transformers.SiglipModel(transformers.SiglipConfig(**towers)).save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(_WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_resnet(folder):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, layer_type="basic"
    )
    transformers.ResNetModel(config).save_pretrained(folder)
    return folder


def faster_rcnn(depth, size, proposals, classes=7):
    """Its heads are scaled so that it really finds boxes, of many sizes and classes, with scores far apart."""
    torch.manual_seed(0)
    network = FasterRCNN(
        resnet_fpn_backbone(backbone_name=depth, weights=None, trainable_layers=5),
        classes,
        min_size=size,
        max_size=size,
        rpn_pre_nms_top_n_test=proposals,
        rpn_post_nms_top_n_test=proposals,
    )
    network.eval().requires_grad_(False)

    def to_spread(spread):
        def rescale(module, inputs, output):
            module.weight *= spread / output.std()
            if module is network.roi_heads.box_predictor.cls_score:  # or one class would win everywhere
                module.bias -= module.forward(*inputs).mean(0)
            hooks.pop(module).remove()
            return module.forward(*inputs)

        return rescale

    head, predictor = network.rpn.head, network.roi_heads.box_predictor
    spreads = {each: 1 for each in network.backbone.modules() if isinstance(each, torch.nn.Conv2d)}
    spreads |= {head.cls_logits: 1, head.bbox_pred: 0.3, predictor.cls_score: 2, predictor.bbox_pred: 1}
    hooks = {module: module.register_forward_hook(to_spread(spread)) for module, spread in spreads.items()}
    network([torch.nn.functional.interpolate(torch.rand(1, 3, 8, 8), size, mode="bilinear")[0]])
    return network
