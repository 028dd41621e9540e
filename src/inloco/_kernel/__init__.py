"""The kernel IR: typed, structured loops over explicit vectors, free of any back end."""
