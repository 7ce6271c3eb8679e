"""The judge reward: asks another model to grade the completions."""
