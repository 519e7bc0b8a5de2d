"""What no context-free grammar can rule out: a repeated item of a set, and a repeated key."""
