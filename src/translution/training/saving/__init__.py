"""What the loop writes as it goes: its claim on the folder, checkpoints and the best weights."""
