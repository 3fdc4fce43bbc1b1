"""gunicorn's settings. It reads this file from its working directory."""

wsgi_app = "app:app"
bind = "127.0.0.1:8000"
workers = 4
threads = 8  # calls mostly wait, and a threaded worker is not killed for one that takes minutes
graceful_timeout = 300  # a restart waits for responses that are already billed
control_socket_disable = True
