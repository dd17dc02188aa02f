"""Worker processes: they hold a copy of the plan, and compute the parts that they are sent."""
