"""Jobs on a cluster, as seen from the machine that submits them. Nothing here imports torch."""
