"""The decoder blocks of a Llama in one native call."""
