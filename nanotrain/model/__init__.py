"""The decoder and its families, and LoRA and FP8, which are put on it from outside."""

from nanotrain.model.decoder import Decoder
