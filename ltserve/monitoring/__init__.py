"""What the server is doing: metrics, request logs, traces and the dashboard."""
