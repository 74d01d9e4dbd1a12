"""The rows suite: its workloads and its recorded results."""
