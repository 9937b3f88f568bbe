"""From sources to batches: readers, tokenizers, token files, templates, mixing and packing."""

from nanotrain.data.chat.templates import Template
from nanotrain.data.datasets.example import Example, Group
from nanotrain.data.datasets.loader import Loader
from nanotrain.data.read.row import Tally
from nanotrain.data.sources import Source
from nanotrain.data.tokenizer.tokenizer import Tokenizer
