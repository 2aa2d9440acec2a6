"""Questions about a graph, one for each file. They answer with data, which `report` puts into words."""
