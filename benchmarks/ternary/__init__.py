"""The ternary suite: its workloads and its recorded results."""
