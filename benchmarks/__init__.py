"""greta beside its peers, in one run on one device."""
