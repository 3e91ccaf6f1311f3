"""smdebug's hook API, JSON files, Trial, Rule and old folders, as a layer over the recorder and the store."""
