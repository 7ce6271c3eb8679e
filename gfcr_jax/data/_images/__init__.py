"""Takes images from rows to token ids, and gives the vision tower their pixels."""
