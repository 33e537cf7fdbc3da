"""DataModules: they join a source of experience to the Trainer."""
