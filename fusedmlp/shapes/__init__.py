"""The counting core: exact integer arithmetic, without torch."""
