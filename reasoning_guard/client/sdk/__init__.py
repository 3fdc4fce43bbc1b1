"""Everything the guard knows of the SDK's internals. `tests/client/test_sdk_contract.py` holds the SDK to it.

Every call passes through `client.request(cast_to, options, stream=, stream_cls=)`, and every transport retry
through `client._sleep_for_retry`. The clients override those, and nothing is patched globally.
"""
