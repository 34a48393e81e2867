"""What a call means: shapes, validation, visibility and errors. No framework is imported here."""
