package listener

import (
	"context"
	"errors"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// A meter ends a stranger's connection once it has sent its allowance. The
// flow-control windows are sized for chunks and would let it park megabytes.
type meter struct {
	net.Conn
	caller *caller
	left   int
}

var errAllowance = errors.New("too many bytes from a connection that has not authenticated")

func (m *meter) Read(p []byte) (int, error) {
	if m.caller.trusted.Load() {
		return m.Conn.Read(p)
	}
	if m.left == 0 {
		m.caller.drop("bytes", errAllowance.Error())
		return 0, errAllowance
	}
	n, err := m.Conn.Read(p[:min(len(p), m.left)])
	m.left -= n
	return n, err
}

func (m *meter) Close() error {
	m.caller.leave()
	return m.Conn.Close()
}

func (m *meter) Write(p []byte) (int, error) {
	n, err := m.Conn.Write(p)
	if c := m.caller; !c.trusted.Load() {
		if left := c.unread.Add(-int64(n)); left < 0 { // framing earns no credit
			c.unread.Add(-left)
		}
	}
	return n, err
}

// owe counts a reply until the meter has written as much. gRPC queues the
// replies of finished calls for as long as the caller keeps its window shut.
func (c *caller) owe(reply any) {
	if m, ok := reply.(proto.Message); ok && !c.trusted.Load() {
		c.unread.Add(int64(proto.Size(m)))
	}
}

func meterUnary(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	reply, err := handler(ctx, request)
	callerOf(ctx).owe(reply)
	return reply, err
}

func meterStream(srv any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if c := callerOf(stream.Context()); !c.trusted.Load() {
		stream = meteredStream{stream, c}
	}
	return handler(srv, stream)
}

type meteredStream struct {
	grpc.ServerStream
	caller *caller
}

func (s meteredStream) SendMsg(m any) error {
	s.caller.owe(m)
	return s.ServerStream.SendMsg(m)
}
