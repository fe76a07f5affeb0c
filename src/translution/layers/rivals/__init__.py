"""The published mixers and positions that the layers are measured against."""
