"""Loading a model, and turning requests into its inputs."""
