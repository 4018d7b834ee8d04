"""What to expect before starting: `hivetrain plan` and `hivetrain doctor`."""
