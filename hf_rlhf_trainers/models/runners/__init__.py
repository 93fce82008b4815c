"""Each runner tests one model for one task, and then runs it on the fast or the plain path."""
