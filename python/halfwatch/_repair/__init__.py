"""Reading and rewriting programs. The rules are in C++."""
