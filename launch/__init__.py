"""The command line, the launcher and the trainer. Private: use `shunter`."""
