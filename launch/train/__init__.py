"""`shunter train`: the settings, the step, the loop and the run folder."""
