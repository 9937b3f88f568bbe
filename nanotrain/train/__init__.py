"""The objectives, the step, the loop, the optimizer and the processes."""
