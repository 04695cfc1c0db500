"""Finds the sentence nearest to a question, with a frozen MiniLM that skips its padding. It needs transformers."""

import argparse

import torch
import transformers

import sparsenn.torch

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The train leaves at noon.",
    "Knead the dough, let it rise for an hour somewhere warm, and bake it until the crust sounds hollow.",
    "Cats sleep a lot.",
    "A matrix that is mostly zeros can be stored as a list of its other entries.",
]


@torch.no_grad()
def embed(model, tokens):
    """The mean of each sentence's real tokens, with a length of 1."""
    summed = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(summed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="How do I make bread?")
    texts = [parser.parse_args().question, *SENTENCES]
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(texts, padding=True, truncation=True, return_tensors="pt")

    stock = transformers.AutoModel.from_pretrained(NAME)
    with sparsenn.trace() as decisions:
        vectors = embed(sparsenn.torch.freeze(stock, skip_padding=True), tokens)
    print("nearest:", SENTENCES[(vectors[1:] @ vectors[0]).argmax()])
    print(*[each.reason for each in decisions if each.op == "skip_padding"])
    print(f"largest difference: {(vectors - embed(stock, tokens)).abs().max():.1e}")


if __name__ == "__main__":
    main()
