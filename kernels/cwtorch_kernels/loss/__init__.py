"""From costs and grades to a training loss, with its slopes."""
