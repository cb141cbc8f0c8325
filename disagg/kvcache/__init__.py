"""The pool's tensor, block allocation and the prefix cache."""
