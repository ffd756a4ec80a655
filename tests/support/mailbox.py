import email
import email.policy
import json

from aiosmtpd.controller import Controller

from airflow_refresh_provider.demo.local_airflow import free_port


class Mailbox(list):
    """The mail server of an Airflow. It is up only inside its ``with`` block."""

    def __init__(self, airflow):
        self._server = Controller(self, "127.0.0.1", port := free_port())
        extra = {"disable_tls": True, "disable_ssl": True, "from_email": "airflow@example.com", "retry_limit": 1}
        where = {"host": "127.0.0.1", "port": port, "extra": json.dumps(extra)}
        airflow.api("connections", "POST", {"connection_id": "smtp_default", "conn_type": "smtp", **where})

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop()

    async def handle_DATA(self, server, session, envelope):
        self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    def about(self, name):
        return [message for message in self if name in message["Subject"]]
