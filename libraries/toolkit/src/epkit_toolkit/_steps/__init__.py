"""`StepList`: a partition as a list of kernel calls, which can be run, stored and loaded."""
