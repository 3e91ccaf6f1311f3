"""Works out what every view shows: the verdict, incidents, what was not seen, and lost time."""
