"""The attention suite: its workloads and its recorded results."""
