"""Files that do a whole task for an app, with what comes before and after the model inside. One package a medium."""
