package wire

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/experimental"
)

const (
	// streamWindow bounds what a peer can send on a stream ahead of our reads.
	// gRPC reopens it a quarter at a time and [Conn] may sit on one such update,
	// so only half is sure to be open. That must exceed the largest chunk, or
	// Conn could sit on the frames that would reopen it, and also what the
	// executor expects a link to take without the peer's help.
	streamWindow = 6 << 20
	// connWindow reopens as data arrives, read or not, so it bounds nothing.
	connWindow = 1 << 28
)

// ServerOptions tunes a server whose credentials come from [Credentials].
func ServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ForceServerCodecV2(newCodec()),
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.StaticConnWindowSize(connWindow),
		grpc.ReadBufferSize(0), // Conn does the work of both buffers
		grpc.WriteBufferSize(0),
		experimental.BufferPool(pool{}),
	}
}

// DialOptions tunes a client whose credentials come from [Credentials].
func DialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(newCodec())),
		grpc.WithStaticStreamWindowSize(streamWindow),
		grpc.WithStaticConnWindowSize(connWindow),
		grpc.WithReadBufferSize(0),
		grpc.WithWriteBufferSize(0),
		experimental.WithBufferPool(pool{}),
		grpc.WithNoProxy(),
		grpc.WithDisableRetry(),
		grpc.WithDisableServiceConfig(),
		grpc.WithIdleTimeout(0),
	}
}
