"""An HTTPS receiver that is busy the first time. It writes each sender's user ID to `posts`."""
import http.server
import os
import ssl
import sys


class Receiver(http.server.BaseHTTPRequestHandler):
    status = 503

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        port = f":{self.client_address[1]:04X}"
        sockets = (line.split() for line in open("/proc/net/tcp"))
        with open("posts", "a") as posts:
            print(Receiver.status, next(it[7] for it in sockets if it[1].endswith(port)), file=posts)
        self.send_response(Receiver.status)
        self.end_headers()
        Receiver.status = 204


os.chdir(sys.argv[1])
server = http.server.HTTPServer(("127.0.0.1", 443), Receiver)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("hook.pem", "hook.key")
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
