"""Loop fusion across the nests of a program, once the sizes tell the long axes from the short ones."""
