"""The public Arrow tables: their columns, and conversion from and to records."""
