"""From sources to batches: readers, tokenizers, token files, templates, mixing and packing."""
