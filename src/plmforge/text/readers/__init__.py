"""One reader for each file format. `tables.open_table` chooses among them."""
