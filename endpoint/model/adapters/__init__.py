"""Reading adapters, attaching them to their base, and giving each row of a batch its own."""
