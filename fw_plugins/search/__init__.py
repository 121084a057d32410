"""The search algorithms. Each is one step on a batch of jobs."""
