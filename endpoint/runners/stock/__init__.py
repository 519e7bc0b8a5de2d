"""The model's own forward pass, on a padded batch."""
