"""The parts of test/tools/guest."""
