"""Models that think before they answer: the thought is free, and a grammar holds only what follows it."""
