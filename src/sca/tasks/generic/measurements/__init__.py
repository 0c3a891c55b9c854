"""The measurements that these tasks share."""
