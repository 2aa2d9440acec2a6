"""`assert_matches`: a function held to a float64 reference on hard inputs."""
