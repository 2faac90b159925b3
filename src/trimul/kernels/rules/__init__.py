"""Each pass's kernel and tiles, in one file for each family. Nothing is tuned at run time."""
