"""Greedy generation in the engines: one graph reads the prompt, and another makes each further token.

Shapes stay static because the cache of keys and values has a fixed length. New positions enter at its right, and
the unused ones at its left are masked.
"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from transformers import DynamicCache, EncoderDecoderCache

import engines


def _as_cache(tensors):
    """From each layer's keys and values in turn, which are (batch, heads, positions, width)."""
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def _as_tensors(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class _Stage(torch.nn.Module):
    def __init__(self, model, length):
        super().__init__()
        self.model, self.length, self.training = model, length, False

    def extra_repr(self):
        return f"length={self.length}"


class _Prompt(_Stage):
    """Returns the next token's scores and the cache. After those, an encoder's keys and values, which never change."""

    def forward(self, tokens):
        if self.model.config.is_encoder_decoder:
            start = torch.full_like(tokens[:, :1], self.model.config.decoder_start_token_id)
            output = self.model(tokens, decoder_input_ids=start, use_cache=True)
            cache = output.past_key_values.self_attention_cache
            encoded = _as_tensors(output.past_key_values.cross_attention_cache)
        else:
            output = self.model(tokens, use_cache=True, logits_to_keep=1)
            cache, encoded = output.past_key_values, []
        padded = [F.pad(tensor, (0, 0, self.length - tensor.shape[2], 0)) for tensor in _as_tensors(cache)]
        return output.logits[:, -1], padded, encoded


class _Step(_Stage):
    """Returns the next token's scores and the cache. `position` is the token's, and so the count of those before it."""

    def forward(self, token, position, *tensors):
        is_used = torch.arange(self.length + 1) >= self.length - position
        if self.model.config.is_encoder_decoder:
            half = len(tensors) // 2
            cache = _as_cache(tensors[:half])
            both = EncoderDecoderCache(cache, _as_cache(tensors[half:]))
            unread = torch.zeros(len(token), tensors[-1].shape[2], self.model.config.hidden_size)
            output = self.model(
                encoder_outputs=(unread,), decoder_input_ids=token, decoder_attention_mask=is_used, cache=both
            )
        else:
            cache = _as_cache(tensors)
            output = self.model(token, attention_mask=is_used, position_ids=position, cache=cache)
        return output.logits[:, -1], [tensor[:, :, 1:] for tensor in _as_tensors(cache)]


def as_peers(model, prompt, count, as_functions=engines.as_functions):
    """By engine, a call that gives what `model.generate` does when asked for exactly `count` new tokens."""
    config = model.config
    start = torch.full_like(prompt[:, :1], config.decoder_start_token_id) if config.is_encoder_decoder else prompt
    first, later = (stage(model, start.shape[1] + count - 2) for stage in (_Prompt, _Step))
    with torch.no_grad():
        scores, cache, encoded = first(prompt)
    token = scores.argmax(1, keepdim=True)
    readers = as_functions(first, prompt)
    steppers = as_functions(later, token, torch.full_like(token, start.shape[1]), *cache, *encoded)

    def choose(scores):
        scores[:, config.eos_token_id] = -np.inf
        return scores.argmax(1, keepdims=True)

    def generate(read, step):
        scores, *arrays = read(prompt.numpy())
        past, constant = arrays[: len(cache)], arrays[len(cache) :]
        tokens = [choose(scores)]
        for position in range(start.shape[1], start.shape[1] + count - 1):
            scores, *past = step(tokens[-1], np.full_like(tokens[-1], position), *past, *constant)
            tokens.append(choose(scores))
        return [np.hstack([start.numpy(), *tokens])]

    return {name: partial(generate, readers[name], steppers[name]) for name in readers}


def in_int8(model, prompt, count):
    """Return the same call in ONNX Runtime's dynamic int8, and its scores for the first new token."""
    functions = []

    def as_functions(stage, *inputs):
        functions.append(engines.as_int8_function(stage, *inputs))
        return {"int8": functions[-1]}

    generate = as_peers(model, prompt, count, as_functions)["int8"]
    return generate, functions[0](prompt.numpy())[0].copy()
