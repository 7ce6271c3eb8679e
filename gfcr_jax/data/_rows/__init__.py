"""Finds the prompt and the answer among the columns of a row."""
