"""`run()`, `Run`, study files and `compare()`."""
