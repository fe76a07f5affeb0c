"""Using a run: scoring, predicting, generating, exporting, and as a calculator."""
