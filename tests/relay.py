"""A gRPC server on loopback that passes calls on to the real one, and lets a test meddle."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from tritonclient.grpc import service_pb2_grpc

from slipway import wire


def refuse(context):
    context.abort(grpc.StatusCode.UNAVAILABLE, wire.QUEUE_FULL)


class Relay(service_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self, stub):
        self._stub = stub
        self.requests = []
        # Gets the request's number, from 1, and its gRPC context. It may wait, or abort the call.
        self.before = lambda number, context: None
        # Gets the request's number, and each response to change in place.
        self.after = lambda number, response: None

    def ServerReady(self, request, context):
        return self._stub.ServerReady(request)

    def ModelStatistics(self, request, context):
        return self._stub.ModelStatistics(request)

    def ModelConfig(self, request, context):
        return self._stub.ModelConfig(request)

    def ModelInfer(self, request, context):
        number = self._admit(request, context)
        try:
            response = self._stub.ModelInfer(request)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
        self.after(number, response)
        return response

    def ModelStreamInfer(self, requests, context):
        number = self._admit(request := next(requests), context)
        for message in self._stub.ModelStreamInfer(iter([request])):
            self.after(number, message.infer_response)
            yield message

    def _admit(self, request, context):
        self.requests.append(request)
        self.before(number := len(self.requests), context)
        return number


@contextmanager
def relaying(address):
    with grpc.insecure_channel(address) as channel:
        relay = Relay(service_pb2_grpc.GRPCInferenceServiceStub(channel))
        server = grpc.server(ThreadPoolExecutor(64))
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(relay, server)
        relay.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield relay
        finally:
            server.stop(0).wait()
