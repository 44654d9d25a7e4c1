"""How arrays are split over a mesh."""
