"""The tokenizers of transformers checkpoints, read without transformers."""
