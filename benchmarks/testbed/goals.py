"""Each task's target accuracy, and the cap on a run's tokens.

They were set from GRPO alone: with 8 groups of 8 and a rate of 3e-4, it needs about a third of the cap.
"""

TARGETS = {"route": 0.8, "execute": 0.9, "sort": 0.75, "sums": 0.9}
CAP = 1_500_000
