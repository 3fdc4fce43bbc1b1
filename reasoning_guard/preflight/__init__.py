"""From the caller's request to the plan of its first attempt: model, effort, parameters and cap. It does no I/O."""
