"""What carries a call's attempts: HTTP, a stream, a WebSocket or a background job. A batch line is in `batches/`."""
