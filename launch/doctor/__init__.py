"""`shunter doctor`. Whatever touches a driver runs in a process of its own, which may crash or hang."""
