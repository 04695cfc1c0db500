"""What the ops' plans share: loops over blocks, and routes with the cost of their conversions."""
