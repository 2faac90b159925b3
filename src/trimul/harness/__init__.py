"""The leaderboard's cases, its clock and its tolerance, for `python -m trimul` and the benchmarks."""
