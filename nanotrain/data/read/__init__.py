"""From files, folders and Hub data sets to rows."""
