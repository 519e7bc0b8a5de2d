"""Making a folder into a repository that Inference Endpoints runs."""
