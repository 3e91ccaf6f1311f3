"""Works out what every view shows: the verdict, incidents, blind spots and lost time."""
