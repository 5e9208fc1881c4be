"""Detection: the evidence that is measured in each update, the detectors that score it, and the rules that flag."""
