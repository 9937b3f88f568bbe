"""Rows as tokens: the data sets of fine-tuning, and the order of training."""
