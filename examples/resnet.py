"""Any exportable module as a tensor model: ResNet-50, which classifies images. Building it needs transformers.

lt-compile examples/resnet.py -o resnet.pt2
lt-serve resnet.pt2
"""

import torch
from transformers import ResNetForImageClassification

import ltserve


def build() -> ltserve.TensorModel:
    module = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return ltserve.TensorModel(module, inputs={"pixel_values": torch.rand(1, 3, 224, 224)}, outputs=["logits"])
