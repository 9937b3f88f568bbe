"""The one training loop, with its optimizer, run state and reporting."""
