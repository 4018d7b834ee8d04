"""hivetrain and stock hivemind on the same work. Run `make bench DATA=FILE`; docs/performance.md has the method."""
