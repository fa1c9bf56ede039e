"""An artifact as a header, an object file and weights."""
