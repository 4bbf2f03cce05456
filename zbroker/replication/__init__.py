"""Journal replication: leader election through etcd, and synchronous mirroring of the journal files to followers."""
