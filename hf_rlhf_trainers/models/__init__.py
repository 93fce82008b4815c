"""Loading models, and running them on the fast or the plain path."""
