"""What an evaluation returns: its verdicts and figures, its findings, and their words."""
