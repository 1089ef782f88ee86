"""What a study and its runs record: ledger, tables, seals, amendments, seen rows, timestamps and reviews."""
