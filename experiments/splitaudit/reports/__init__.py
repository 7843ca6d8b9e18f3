"""Results for people: one page, shown on the terminal, as report.html and as CSV."""
