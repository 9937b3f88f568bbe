"""Loading, saving, training and running tokenizers."""
