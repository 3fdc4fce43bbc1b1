from contextlib import ExitStack

import openai
import pytest


@pytest.fixture(params=["in process", "served"])
def connect(request):
    """Return a factory of SDK clients for a fake server, once through the transport and once over a socket."""
    with ExitStack() as stack:

        def connect(model, max_retries=0, **keywords):
            if request.param == "served":
                options = {"base_url": stack.enter_context(model.serve()), "api_key": "key"}
            else:
                options = model.options()
            return stack.enter_context(openai.OpenAI(**options, max_retries=max_retries, **keywords))

        yield connect
