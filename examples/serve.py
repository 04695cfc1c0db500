"""Finds the sentence nearest to a question, with MiniLM's ONNX file and no PyTorch.

It needs the `onnx` extra, `tokenizers` and `huggingface_hub`.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import sparsenn.onnx as ort

NAME = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The train leaves at noon.",
    "Knead the dough, let it rise for an hour somewhere warm, and bake it until the crust sounds hollow.",
    "Cats sleep a lot.",
    "A matrix that is mostly zeros can be stored as a list of its other entries.",
]


class Embedder:
    """Threads may share one."""

    def __init__(self):
        self.session = ort.InferenceSession(hf_hub_download(NAME, "onnx/model.onnx"), skip_padding=True)
        # This file pads or cuts every text to 128 tokens, and the session skips the padding.
        self.tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
        if hasattr(self.tokenizer, "compile"):  # from version 1.0 on, which `transformers` doesn't yet allow
            self.tokenizer = self.tokenizer.compile()

    def __call__(self, texts):
        """Return the mean of each text's real tokens, scaled to a length of 1."""
        encodings = self.tokenizer.encode_batch(texts)
        mask = np.array([each.attention_mask for each in encodings])  # (texts, tokens)
        feed = {
            "input_ids": [each.ids for each in encodings],
            "attention_mask": mask,
            "token_type_ids": [each.type_ids for each in encodings],
        }
        (hidden,) = self.session.run(None, feed)  # (texts, tokens, 384)
        summed = hidden.sum(axis=1, where=mask[..., None] == 1)
        return summed / np.linalg.norm(summed, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="How do I make bread?")
    question = parser.parse_args().question

    embed = Embedder()
    similarities = embed(SENTENCES) @ embed([question])[0]
    print("nearest:", SENTENCES[similarities.argmax()])
    print(f"similarity: {similarities.max():.3f}")


if __name__ == "__main__":
    main()
