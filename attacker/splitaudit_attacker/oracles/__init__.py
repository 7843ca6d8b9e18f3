"""The source of gradients that attacks are written against."""
