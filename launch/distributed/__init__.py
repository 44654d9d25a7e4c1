"""Joins the ranks of a job and keeps them in touch: `shunter.init` and what it stands on."""
