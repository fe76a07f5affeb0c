"""A converted model in the folders that transformers and PEFT write."""
