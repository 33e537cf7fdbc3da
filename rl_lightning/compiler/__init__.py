"""Records a function's tensor operations once, and reruns them as native code."""
