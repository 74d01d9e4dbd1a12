"""The linear attention suite: its workloads and its recorded results."""
