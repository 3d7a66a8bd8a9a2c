"""The methods that choose codes for a matrix. They know nothing of how a format lays them out."""
