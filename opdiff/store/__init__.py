"""Shards and dumps: the only importer of h5py."""

from opdiff.store.excerpt import Excerpt
from opdiff.store.index import Entry
from opdiff.store.reader import Dump, find_dump
from opdiff.store.record import NOWHERE, Outcome, Record, Site
from opdiff.store.writer import ShardWriter
