"""Time submission.py beside its peers. The entry point is run.py."""
