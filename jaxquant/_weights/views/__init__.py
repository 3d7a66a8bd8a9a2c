"""Views, which stand for a weight as long as a function only rearranges or scales it."""
