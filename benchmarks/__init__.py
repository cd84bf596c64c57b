"""Speed and memory, as ratios between contestants that take turns in one run."""
