"""A query has too few heads to fill a tile, and shares its keys with no other. So features lie along the lanes."""
