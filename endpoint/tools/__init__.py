"""Tool calls, whatever protocol asked for them: the prompt, the grammar and the reading of the reply."""
