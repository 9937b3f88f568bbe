"""From sources to batches: readers, tokenizers, token files, templates, mixing and packing."""

from nanotrain.data.example import Example, Group, Pair, Prompt
from nanotrain.data.loader import Loader
from nanotrain.data.readers.row import Tally
from nanotrain.data.sources import Source
from nanotrain.data.templates import Template
from nanotrain.data.tokenizer import Tokenizer
