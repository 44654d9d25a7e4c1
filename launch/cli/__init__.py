"""`main`, and one module for each command. They stay light to import, so that `shunter --help` is quick."""
