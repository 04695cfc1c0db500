"""Frozen models generating 16 tokens with `precision="int16"`, against the same in float32.

The errors are those of the first new token's scores.
"""

import torch

import engines
import generation
import sparsenn.torch
from harness import Inexact, Sides, row
from rows.pretrained import GPT2, _tokens, load

TOKENS = 16
MOST_ERROR = 2e-3


@torch.no_grad()
def generating(name):
    stock = load("AutoModelForCausalLM", name).float().eval()
    inputs = _tokens(name, TOKENS, 1)
    rounded = sparsenn.torch.freeze(stock, precision="int16")
    unrounded = sparsenn.torch.freeze(stock)
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False}

    exact = stock(**inputs).logits[:, -1]
    our_scores = rounded.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits[0]
    our_error = engines.relative_error([our_scores], [exact])
    int8, their_scores = generation.in_int8(stock, inputs["input_ids"], TOKENS)
    unrounded.generate(**inputs, **options)

    def check():
        assert our_error <= MOST_ERROR

    return Sides(
        lambda: rounded.generate(**inputs, **options),
        {"our float32": lambda: unrounded.generate(**inputs, **options)},
        check=check,
        inexact=Inexact(int8, engines.relative_error([their_scores], [exact]), our_error),
    )


TABLES = {
    "int16 generation": [
        row("DistilGPT-2, int16, generating", 1.3, generating, GPT2),
        row("SmolLM2-135M, int16, generating", 1.3, generating, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ]
}
CAPTIONS = {"int16 generation": __doc__.strip()}
