"""`python -m halfwatch`, and the parts of the `halfwatch` command that need Python."""
