"""The paged suite: its workloads and its recorded results."""
