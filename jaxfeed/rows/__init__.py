"""How rows are described and held: trees, specs, columns, and the checks on users' values."""
