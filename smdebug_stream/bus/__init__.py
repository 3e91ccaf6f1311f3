"""The bus: the actors that merge the ranks' steps into one stream, run rules on it, and store it.

Start with `coordinator`. `runtime` runs the actors on Ray or on threads, and only it imports Ray.
"""
