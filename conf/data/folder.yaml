# Your own images: give data.path, or DATA on the command line.
name: null
