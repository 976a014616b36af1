package link

import (
	"errors"
	"io"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/server/internal/chunk"
	"github.com/rankmesh/rankmesh/server/internal/wire"
)

// explainWithin is how long a broken data stream waits for the control stream
// to give the real cause.
const explainWithin = time.Second

// connect sees to it that a stream gets opened. Only the side that dialled can
// open one, so the other asks it to. mu is held.
func (m *Mesh) connect(s *Stream) {
	l := m.need(s.peer.rank).link
	switch {
	case s.reading:
	case l == nil && s.peer.gone != "", l != nil && l.down:
		s.end()
	case l == nil:
	case l.client == nil:
		l.post(&pb.Signal{Kind: &pb.Signal_OpenChannel{OpenChannel: &pb.OpenChannel{Channel: s.channel.id}}})
	default:
		s.reading = true
		s.peer.readers++
		m.spawn(func() { m.streamEnded(s, l.openData(s)) })
	}
}

// openData runs the dialler's end of a data stream.
func (l *link) openData(s *Stream) error {
	rpc, err := pb.NewPeerServiceClient(l.client).Data(l.ctx)
	if err != nil {
		return err
	}
	// Until a client stream has had an answer, gRPC keeps what it sent.
	l.greet(s, rpc)
	defer l.conn.Forget(&s.inlet)
	answer := wire.NewIncoming(&s.inlet)
	if err := rpc.RecvMsg(answer); err != nil {
		return err
	}
	answer.Free()
	s.attach(l.conn, rpc, func() { _ = rpc.CloseSend() })
	return s.read(rpc)
}

// serveData runs the acceptor's end of a data stream.
func (l *link) serveData(rpc pb.PeerService_DataServer, channel uint64) error {
	m := l.mesh
	s, err := m.claim(l, channel)
	if err != nil {
		return err
	}
	l.greet(s, rpc)
	finished, ended := make(chan struct{}), make(chan error, 1)
	s.attach(l.conn, rpc, func() { close(finished) })
	m.mu.Lock()
	m.spawn(func() {
		err := s.read(rpc)
		l.conn.Forget(&s.inlet)
		ended <- err
		m.streamEnded(s, err)
	})
	m.mu.Unlock()
	select {
	case <-finished:
		return nil
	case err := <-ended:
		if errors.Is(err, io.EOF) {
			return nil
		}
	case <-l.ctx.Done():
	}
	return status.Error(codes.Unavailable, "the link is closed")
}

// greet sends the chunk that names a stream's channel.
func (l *link) greet(s *Stream, rpc messages) {
	_ = rpc.SendMsg(l.conn.Greeting(&chunk.Header{Seq: s.channel.id}, &s.inlet)) // the next read gives the reason for any failure
}

func (m *Mesh) claim(l *link, channel uint64) (*Stream, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if l.peer == nil || l.peer.link != l {
		return nil, status.Error(codes.PermissionDenied, "this connection carries no link")
	}
	s, err := m.streamFor(channel, l.peer)
	if err != nil {
		return nil, status.Error(codes.ResourceExhausted, err.Error())
	}
	if s.reading {
		return nil, status.Error(codes.AlreadyExists, "that channel has a stream already")
	}
	s.reading = true
	s.peer.readers++
	return s, nil
}

// streamEnded notes that a stream will bring nothing more.
func (m *Mesh) streamEnded(s *Stream, err error) {
	p := s.peer
	if !errors.Is(err, io.EOF) && !s.discarding() {
		if !m.until(explainWithin, func() bool { return m.Err() != nil || p.link.down }) {
			_ = m.Fail(fault.ErrPeerLost, p.rank, "a data stream from %s to %s broke: %v", m.Who(p.rank), m.Who(m.cfg.Rank), err)
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	s.end()
	p.readers--
	m.payFarewells()
}
