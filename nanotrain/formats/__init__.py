"""Model folders, adapters, GGUF, the card and the Hub."""
