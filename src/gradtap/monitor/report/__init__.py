"""One offline HTML page from gradient logs. Needs the `report` extra."""
