"""Turns prompts and chat turns into token ids, and token ids back into text."""
