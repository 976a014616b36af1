package link

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/server/internal/transport"
	"github.com/rankmesh/rankmesh/server/internal/transport/grpcstream"
)

// explainWithin is how long a broken path waits for the control stream to give the
// real cause.
const explainWithin = time.Second

// A stream is what a mesh knows of a [transport.Stream]. The mesh's mu guards it.
type stream struct {
	*transport.Stream
	channel *Channel
	peer    *peer

	opened   bool // its gRPC stream has been begun
	answered bool // and the acceptor has it
	// Of the paths beside that one, how many it should have, and which have been begun.
	wanted uint32
	begun  [transport.MaxPaths + 1]bool
	broken error
}

// over reports whether the stream has no use for another path. mu is held.
func (s *stream) over() bool {
	m := s.channel.mesh
	_, live := s.peer.streams[s]
	return !live || !m.up(s.peer) || m.Err() != nil || s.channel.closed() || m.goodbyes[s.peer.rank] != nil
}

// connect sees to it that a stream gets the paths that it wants. Only the side
// that dialled can open them, so the other asks it to. mu is held.
func (m *Mesh) connect(s *stream) {
	p := s.peer
	m.machine.Need(p.rank)
	switch l := p.link; {
	case p.gone:
		if !s.opened {
			s.End()
		}
	case l == nil:
	case l.client == nil:
		if !s.opened || s.wanted > 0 && l.paths.faster() {
			l.post(&pb.Signal{Kind: &pb.Signal_OpenChannel{OpenChannel: &pb.OpenChannel{Channel: s.channel.id, Paths: s.wanted}}})
		}
	case !s.opened:
		s.opened = true
		m.spawn(func() { l.openData(s) })
	case s.answered:
		l.openPaths(s)
	}
}

// streamFor returns the stream that a peer asks for, or fails the epoch. mu is held.
func (m *Mesh) streamFor(id uint64, p *peer) *stream {
	if m.channels[id] == nil && len(m.channels) >= maxChannels {
		m.fail(fault.ErrAborted, p.rank, "%s opened over %d channels to %s", m.Who(p.rank), maxChannels, m.Who(m.cfg.Rank))
		return nil
	}
	return m.channel(id).stream(p)
}

// openFor does what a link's acceptor asks. mu is held.
func (m *Mesh) openFor(p *peer, request *pb.OpenChannel) {
	if s := m.streamFor(request.GetChannel(), p); s != nil {
		s.wanted = max(s.wanted, min(request.GetPaths(), transport.MaxPaths))
		m.connect(s)
	}
}

// attach gives a stream a path. closed, which may be nil, is called with mu. mu is held.
func (m *Mesh) attach(s *stream, number uint32, conn transport.Conn, closed func()) {
	c := s.channel
	m.attached[c]++
	s.Attach(int(number), conn, func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.attached[c]--; m.attached[c] == 0 {
			delete(m.attached, c)
		}
		if closed != nil {
			closed()
		}
	})
	if m.dropped {
		c.Drop()
	}
}

// openData opens the dialler's end of a data stream.
func (l *link) openData(s *stream) {
	m := l.mesh
	ctx, cancel := context.WithCancel(l.ctx)
	rpc, err := pb.NewPeerServiceClient(l.client).Data(ctx)
	if err == nil {
		_ = rpc.Send(&pb.Chunk{Sequence: s.channel.id}) // Recv gives the reason for any failure
		_, err = rpc.Recv()
	}
	if err != nil {
		cancel()
		m.update(func() { m.noteBroken(s, explained(err)) })
		s.End()
		return
	}
	conn := grpcstream.New(rpc, cancel)
	go conn.Receive()
	go func() {
		if conn.Send() == nil {
			_ = rpc.CloseSend() // it never fails
		}
	}()
	m.update(func() {
		s.answered = true
		m.attach(s, 0, conn, nil)
		l.openPaths(s)
	})
}

// explained names the cause if the peer finds no link on the connection of a call
// that we made for a link.
func explained(err error) error {
	if status.Code(err) == codes.Unauthenticated {
		return errProxy
	}
	return err
}

// serveData runs the acceptor's end of a data stream.
func (l *link) serveData(rpc pb.PeerService_DataServer, channel uint64) (err error) {
	m := l.mesh
	conn := grpcstream.New(rpc, func() {}) // Close ends Send, and with it the call
	m.update(func() {
		if l.peer == nil || !m.up(l.peer) {
			err = errLinkClosed
		} else if s := m.streamFor(channel, l.peer); s == nil {
			err = status.Error(codes.ResourceExhausted, "too many channels")
		} else if s.opened {
			err = status.Error(codes.AlreadyExists, "that channel has a stream already")
		} else {
			s.opened, s.answered = true, true
			m.attach(s, 0, conn, nil)
		}
	})
	if err != nil {
		return err
	}
	go conn.Receive()
	_ = rpc.Send(&pb.Chunk{Sequence: channel}) // Receive gives the reason for any failure
	if conn.Send() != nil {
		return errLinkClosed
	}
	return nil
}

// noteBroken fails the epoch, unless the control stream soon gives a better cause.
// mu is held.
func (m *Mesh) noteBroken(s *stream, err error) {
	if s.broken != nil || s.channel.closed() {
		return
	}
	s.broken = err
	m.spawn(func() {
		if !m.until(explainWithin, func() bool { return m.Err() != nil || s.peer.gone }) {
			m.update(func() { m.failBroken(s) })
		}
	})
}

func (m *Mesh) failBroken(s *stream) {
	rank := s.peer.rank
	m.fail(fault.ErrPeerLost, rank, "a data stream from %s to %s broke: %v", m.Who(rank), m.Who(m.cfg.Rank), s.broken)
}

// endStreams is for a peer that has gone. What it sent before may still be on its
// way on paths of their own, which have one timeout to end by themselves. mu is held.
func (m *Mesh) endStreams(p *peer) {
	p.gone = true
	for s := range p.streams {
		if !s.opened {
			s.End()
		}
	}
	m.wakeAll()
	m.spawn(func() {
		m.until(m.cfg.Timeout, func() bool { return len(p.streams) == 0 })
		m.update(func() {
			for s := range p.streams {
				s.End()
			}
		})
	})
}

// wakeAll has every call look at the mesh again. mu is held.
func (m *Mesh) wakeAll() {
	for _, c := range m.channels {
		c.Wake()
	}
}
