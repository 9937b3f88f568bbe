"""Loading, saving and training tokenizers."""
