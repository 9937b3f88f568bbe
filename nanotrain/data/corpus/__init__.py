"""Text as tokens: the token files and windows of pretraining."""
