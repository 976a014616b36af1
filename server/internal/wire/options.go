package wire

import (
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/mem"
)

const (
	// streamWindow bounds what a peer can send on a stream ahead of our reads.
	// gRPC reopens a window a quarter at a time, so it must exceed the largest
	// chunk by more than that, or [Conn] could sit on the frames that would
	// reopen it.
	streamWindow = 4 << 20
	// connWindow reopens as data arrives, read or not, so it bounds nothing.
	connWindow = 1 << 28
	readBuffer = 256 << 10
	frameSize  = 16 << 10
)

// ServerOptions tunes a server whose credentials come from [Credentials].
func ServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ForceServerCodecV2(newCodec()),
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.StaticConnWindowSize(connWindow),
		grpc.ReadBufferSize(readBuffer),
		grpc.WriteBufferSize(0), // Conn gathers instead
		experimental.BufferPool(framePool{}),
	}
}

// DialOptions tunes a client whose credentials come from [Credentials].
func DialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(newCodec())),
		grpc.WithStaticStreamWindowSize(streamWindow),
		grpc.WithStaticConnWindowSize(connWindow),
		grpc.WithReadBufferSize(readBuffer),
		grpc.WithWriteBufferSize(0),
		experimental.WithBufferPool(framePool{}),
		grpc.WithNoProxy(),
		grpc.WithDisableRetry(),
		grpc.WithDisableServiceConfig(),
		grpc.WithIdleTimeout(0),
	}
}

// framePool lends gRPC its receive buffers without clearing them, since each
// is filled at once.
type framePool struct{}

var frames = sync.Pool{New: func() any { return new(make([]byte, frameSize)) }}

func (framePool) Get(n int) *[]byte {
	if n > frameSize {
		return mem.DefaultBufferPool().Get(n)
	}
	b := frames.Get().(*[]byte)
	*b = (*b)[:n]
	return b
}

func (framePool) Put(b *[]byte) {
	if cap(*b) != frameSize {
		mem.DefaultBufferPool().Put(b)
		return
	}
	frames.Put(b)
}
