"""Sampling: the decode core, its JetStream engine, and the scheduler that drives it inside the step."""

__all__: list[str] = []
