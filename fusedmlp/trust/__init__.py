"""Which program may run: the check at first use, the race, and what is remembered of both."""
