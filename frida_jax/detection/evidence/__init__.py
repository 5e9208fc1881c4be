"""What can be measured in an update: the privacy attacks and the tests of training that the detectors score."""
