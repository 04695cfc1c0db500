"""Names what is in photographs, with a frozen ResNet-50. It needs transformers and scikit-image."""

import argparse
import time

import skimage
import torch
import transformers

import sparsenn.torch

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # of ImageNet's colours


def prepared(pixels):
    colours = skimage.color.gray2rgb(pixels) if pixels.ndim == 2 else pixels[..., :3]
    image = torch.tensor(skimage.transform.resize(colours, (224, 224)), dtype=torch.float32)
    return ((image - MEAN) / DEVIATION).movedim(2, 0)


@torch.no_grad()
def timed(model, images):
    model(images)  # a frozen model's first call captures its graph
    start = time.perf_counter()
    return model(images).logits, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="default: three of scikit-image's samples")
    photographs = {file: skimage.io.imread(file) for file in parser.parse_args().files}
    photographs = photographs or {name: getattr(skimage.data, name)() for name in ("chelsea", "coffee", "rocket")}
    images = torch.stack([prepared(pixels) for pixels in photographs.values()])

    stock = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    (logits, seconds), (expected, stock_seconds) = timed(sparsenn.torch.freeze(stock), images), timed(stock, images)
    for name, scores in zip(photographs, logits.softmax(1), strict=True):
        print(f"{name}: {stock.config.id2label[scores.argmax().item()]} ({scores.max():.0%})")
    print(f"frozen {seconds * 1e3:.0f} ms, stock {stock_seconds * 1e3:.0f} ms")
    print(f"largest difference: {(logits - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
