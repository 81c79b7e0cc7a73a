"""The language in other programs: a Pygments lexer and an IPython magic. Only those programs import them."""
