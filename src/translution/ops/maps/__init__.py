"""Operators on maps with the channels last, (batch, *size, channels), of one to three axes."""
