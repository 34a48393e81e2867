"""How operations are declared, and the checks that they share. No framework is imported here."""
