"""`distgemm doctor`: checks an installation and a machine, and says what to do about each fault."""
