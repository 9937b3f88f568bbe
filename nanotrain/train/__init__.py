"""The trainer, its objectives, the optimizer and the processes."""
