"""Time trimul beside its peers. The entry point is run.py."""
