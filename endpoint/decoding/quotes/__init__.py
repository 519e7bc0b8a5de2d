"""Writing the stretch of the source that a model meant to quote."""
