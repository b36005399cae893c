"""Running a model: the executor, its cache and its programs, and the generator."""
