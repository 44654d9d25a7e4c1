"""`shunter.fuse`: finds what the ops can compute in any traced function, and calls them in its place."""
