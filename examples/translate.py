"""Exports a T5 that decodes with a cache, for translate: translate.py NAME_OR_FOLDER OUT.pt2."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import DynamicCache, EncoderDecoderCache, T5ForConditionalGeneration

import torchrig

# The next token's logits, the encoder's states, and the keys and values of both kinds of attention.
Step = tuple[Tensor, Tensor, Tensor, Tensor]


def packed(cache: Any) -> Tensor:
    """[layer, key or value, batch, head, position, channel]"""
    return torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])


def unpacked(layers: Tensor) -> Any:
    cache = DynamicCache()
    for i, (keys, values) in enumerate(layers):
        cache.update(keys, values, i)
    return cache


class Translator(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.t5 = T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)

    def start(self, tokens: Tensor) -> Step:
        states = self.t5.encoder(tokens).last_hidden_state
        first = torch.full_like(tokens[:, :1], self.t5.config.decoder_start_token_id)
        return self._decode(first, states, EncoderDecoderCache(DynamicCache(), DynamicCache()))

    def step(self, token: Tensor, states: Tensor, own: Tensor, cross: Tensor) -> Step:
        return self._decode(token, states, EncoderDecoderCache(unpacked(own), unpacked(cross)))

    def _decode(self, token: Tensor, states: Tensor, cache: Any) -> Step:
        output = self.t5(
            encoder_outputs=(states,),
            decoder_input_ids=token,
            past_key_values=cache,
            use_cache=True,
        )
        caches = cache.self_attention_cache, cache.cross_attention_cache
        return output.logits[:, -1], states, packed(caches[0]), packed(caches[1])


if __name__ == "__main__":
    model = Translator(sys.argv[1]).eval()
    tokens = torch.ones(1, 7, dtype=torch.long)
    free = Dim.DYNAMIC
    torchrig.export(
        model,
        sys.argv[2],
        {"start": (tokens,), "step": (tokens[:, :1], *model.start(tokens)[1:])},
        {"start": ({1: free},), "step": (None, {1: free}, {4: free}, {4: free})},
        modes=["eval"],
    )
