"""What a run keeps in its workdir: the config, the lock, logs and checkpoints."""
