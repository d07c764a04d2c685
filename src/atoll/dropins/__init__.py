"""What the drop-ins share: taking the names of the libraries that they replace, and their settings."""
