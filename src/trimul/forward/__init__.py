"""The passes in order, and the schedules that run them: whole, chunked and sharded."""
