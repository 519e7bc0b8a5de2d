"""`endpoint eval`: answers are judged against labels, and summed up in a table and a report."""
