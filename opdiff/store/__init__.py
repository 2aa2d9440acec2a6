"""Shards and dumps: the only importer of h5py."""
