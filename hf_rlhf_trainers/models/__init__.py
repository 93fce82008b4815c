"""Loading, adapting and saving models, with or without a head."""
