"""What each command does: wiring between data/, model/ and train/."""
