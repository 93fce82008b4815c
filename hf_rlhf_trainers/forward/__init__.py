"""Running a batch through a model: how it is packed, what is read out, and the test that shows what is exact."""
