"""The data types that the parts of the system exchange: requests, steps, results, build options and errors."""
