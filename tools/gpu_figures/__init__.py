"""What `make gpu` runs. It is for developers, and is not in the wheel."""
