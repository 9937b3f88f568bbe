"""All around the training loop: the run folder, checkpoints, reports and signals."""
