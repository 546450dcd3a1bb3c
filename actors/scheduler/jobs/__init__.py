"""The three kinds of job in the priority queue."""
