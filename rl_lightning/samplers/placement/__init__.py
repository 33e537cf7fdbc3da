"""Which CPUs the processes of a run use."""
