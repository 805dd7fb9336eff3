"""Jobs that span packages, without Ray."""
