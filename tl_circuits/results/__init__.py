"""Private: the result types. Their public names are exported by `tl_circuits`."""
