"""What `race.py` starts, each in a process of its own: `python -m contenders.FILE NAME CASE`."""
