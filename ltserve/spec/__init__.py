"""The values that cross the system's seams: a request, a step, its result, a build, and the errors."""
