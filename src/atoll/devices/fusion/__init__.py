"""What the devices that generate code share: views, expressions, the vector language and lowering."""
