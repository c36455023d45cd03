"""moto's S3 server on loopback, in a thread, with faults that a test can switch on."""

import logging
import os
import threading
from urllib.parse import unquote

from moto.server import create_backend_app
from werkzeug.serving import make_server

SECRET = "dummy-secret-for-the-test-server"


class S3:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.before = None  # called with each request's method and path; true makes the request fail
        self._moto = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def environment(self):
        """With these the client looks for credentials and a server nowhere else."""
        return {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def client(self):
        import s3fs

        options = {"skip_instance_cache": True, "use_listings_cache": False}
        return s3fs.S3FileSystem(key="dummy", secret=SECRET, endpoint_url=self.endpoint, **options)

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request, respond):
        path = unquote(f"{request['PATH_INFO']}?{request['QUERY_STRING']}".rstrip("?"))
        if (before := self.before) and before(request["REQUEST_METHOD"], path):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("403 Forbidden", [("Content-Type", "application/xml")])  # which the client does not retry
            return [f"<Error><Code>AccessDenied</Code><Message>refused {SECRET}</Message></Error>".encode()]
        return self._moto(request, respond)
