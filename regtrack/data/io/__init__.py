"""Reading files into DataFrames."""
