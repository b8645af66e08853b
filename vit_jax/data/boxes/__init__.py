"""Images with boxes around their objects, and perhaps a mask for each."""
