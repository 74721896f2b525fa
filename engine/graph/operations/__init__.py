"""What nodes do, in a folder for each kind. docs/architecture.md lists them."""
