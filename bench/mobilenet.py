"""MobileNetV2, under the names of timm's checkpoint. timm needs torchvision, which PyTorch's CPU build may lack."""

import torch.nn.functional as F
from torch import nn

CHECKPOINT = "timm/mobilenetv2_100.ra_in1k"
STAGES = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]  # channels, blocks, stride


def _convolution(inputs, outputs, kernel=1, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)


class Separable(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv_dw, self.bn1 = _convolution(inputs, inputs, 3, groups=inputs)
        self.conv_pw, self.bn2 = _convolution(inputs, outputs)

    def forward(self, x):
        return self.bn2(self.conv_pw(F.relu6(self.bn1(self.conv_dw(x)), inplace=True)))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv_pw, self.bn1 = _convolution(inputs, 6 * inputs)
        self.conv_dw, self.bn2 = _convolution(6 * inputs, 6 * inputs, 3, stride, groups=6 * inputs)
        self.conv_pwl, self.bn3 = _convolution(6 * inputs, outputs)
        self.has_shortcut = inputs == outputs and stride == 1

    def forward(self, x):
        y = F.relu6(self.bn1(self.conv_pw(x)), inplace=True)
        y = self.bn3(self.conv_pwl(F.relu6(self.bn2(self.conv_dw(y)), inplace=True)))
        return x + y if self.has_shortcut else y


class MobileNetV2(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_stem, self.bn1 = _convolution(3, 32, 3, 2)
        self.blocks, inputs = nn.Sequential(nn.Sequential(Separable(32, 16))), 16
        for outputs, count, stride in STAGES:
            others = [InvertedResidual(outputs, outputs, 1) for _ in range(count - 1)]
            self.blocks.append(nn.Sequential(InvertedResidual(inputs, outputs, stride), *others))
            inputs = outputs
        self.conv_head, self.bn2 = _convolution(inputs, 1280)
        self.classifier = nn.Linear(1280, 1000)

    def forward(self, x):
        x = self.blocks(F.relu6(self.bn1(self.conv_stem(x)), inplace=True))
        return self.classifier(F.relu6(self.bn2(self.conv_head(x)), inplace=True).mean((2, 3)))


def pretrained():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = MobileNetV2()
    model.load_state_dict(load_file(hf_hub_download(CHECKPOINT, "model.safetensors")))
    return model
