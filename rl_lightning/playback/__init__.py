"""Where pictures go: an mp4, a window or a notebook."""
