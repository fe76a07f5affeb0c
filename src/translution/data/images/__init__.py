"""Images and volumes, from picture files, tables that name them, and arrays."""
