"""The one decoder, the families it can be, and their files."""
