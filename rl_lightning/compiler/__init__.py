"""Records a function's tensor operations once, and replays them as native code."""
