"""`shunter plan`: which layout of a model fits a target, and how fast it should run."""
