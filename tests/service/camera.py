"""A client that behaves as Frigate's `zmq` detector does."""

import json

import numpy as np
import zmq


class Camera:
    def __init__(self, endpoint, name, model, model_type="ssd", timeout=60.0):
        self.endpoint, self.name, self.model = endpoint, name, model
        self.model_type, self.timeout = model_type, timeout
        self.socket, self.uploads = None, 0
        self.connect()

    def connect(self):
        self.close()
        self.socket = zmq.Context.instance().socket(zmq.REQ)
        self.socket.linger = 0
        self.socket.connect(self.endpoint)
        if self.model is not None:
            self.status = json.loads(self.ask({"model_request": True, "model_name": self.name}))
            if not self.status["model_available"]:
                self.uploads += 1
                self.status = json.loads(self.ask({"model_data": True, "model_name": self.name}, self.model))

    def abandon(self, frame, wait):
        """Send a frame, and give up on it when `wait` returns."""
        header = {"shape": frame.shape, "dtype": frame.dtype.name, "model_type": self.model_type}
        self.socket.send_multipart([json.dumps(header).encode(), frame.tobytes()])
        wait()
        self.connect()

    def ask(self, header, *frames, timeout=120.0):
        self.socket.rcvtimeo = round(timeout * 1000)
        self.socket.send_multipart([json.dumps(header).encode(), *frames])
        [reply] = self.socket.recv_multipart()
        return reply

    def detect(self, frame):
        """The rows, or the refusal, or None after a timeout."""
        header = {"shape": frame.shape, "dtype": frame.dtype.name, "model_type": self.model_type}
        try:
            reply = self.ask(header, frame.tobytes(), timeout=self.timeout)
        except zmq.Again:
            return self.connect()
        return np.frombuffer(reply, np.float32).reshape(20, 6) if len(reply) == 480 else json.loads(reply)

    def close(self):
        if self.socket:
            self.socket.close()
