"""Models and adapters as transformers and peft store them, and the Hub."""
