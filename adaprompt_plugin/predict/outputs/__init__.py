"""What a run writes: tables, pictures, a sorted tree and exports."""
