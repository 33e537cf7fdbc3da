"""The command line, presets, sweeps, run folders, plots, playing and export."""
