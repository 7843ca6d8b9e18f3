"""How an audit spends its time: the efforts, their steps, the order of those, and what they take."""
