package link

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/server/internal/wire"
)

// maxBacklog is how many signals may wait on a link before those that will be
// repeated anyway are dropped.
const maxBacklog = 64

// A peer is what a rank knows of another. The mesh's mu guards it.
type peer struct {
	rank    int
	link    *link // set once
	dialing bool
	dialErr error  // the latest attempt's
	gone    string // how it turned out to be absent, if it did

	silent   time.Duration // while we were awake to listen
	received uint64        // the link's bytes when silent was last reset
	suspect  bool
	informed bool          // it knows that the epoch is over, or is past caring
	waited   time.Duration // by calls on streams that have closed

	readers  int  // data streams that may still bring chunks
	farewell bool // we have answered its goodbye
}

func (p *peer) up() bool { return p.link != nil && !p.link.down }

// messages is either end of a gRPC stream.
type messages interface {
	SendMsg(m any) error
	RecvMsg(m any) error
}

// A link is the connection to one peer.
type link struct {
	mesh    *Mesh
	peer    *peer
	conn    *wire.Conn
	client  *grpc.ClientConn // nil if the peer dialled
	control messages
	ctx     context.Context // ends when the link is hung up
	cancel  context.CancelFunc

	// Guarded by the mesh's mu.
	down      bool
	farewell  bool // the peer has answered our goodbye
	beat      int64
	beatHeard time.Duration
	roundTrip time.Duration

	outMu  sync.Mutex
	outbox []*pb.Signal
	posted chan struct{}
}

// peer returns the record of a rank. mu is held.
func (m *Mesh) peer(rank int) *peer {
	p := m.peers[rank]
	if p == nil {
		p = &peer{rank: rank}
		m.peers[rank] = p
	}
	return p
}

// establish makes l the link to its peer. mu is held.
func (m *Mesh) establish(l *link) {
	p := l.peer
	l.posted = make(chan struct{}, 1)
	p.link, p.silent = l, 0
	m.spawn(l.write)
	m.spawn(l.read)
	if m.abort != nil {
		l.post(&pb.Signal{Kind: &pb.Signal_Abort{Abort: m.abort}})
	}
	if m.goodbye != nil {
		l.post(&pb.Signal{Kind: &pb.Signal_Goodbye{Goodbye: m.goodbye}})
	}
	for _, c := range m.channels {
		if s := c.streams[p.rank]; s != nil {
			m.connect(s)
		}
	}
	m.notify()
}

// post queues a signal without blocking.
func (l *link) post(s *pb.Signal) {
	l.outMu.Lock()
	defer l.outMu.Unlock()
	repeated := s.GetHeartbeat() != nil || s.GetProbe() != nil || s.GetProbeReply() != nil
	if repeated && len(l.outbox) >= maxBacklog {
		return
	}
	l.outbox = append(l.outbox, s)
	wire.Signal(l.posted)
}

func (l *link) write() {
	for {
		select {
		case <-l.posted:
		case <-l.ctx.Done():
			return
		}
		l.outMu.Lock()
		batch := l.outbox
		l.outbox = nil
		l.outMu.Unlock()
		for _, s := range batch {
			if l.control.SendMsg(s) != nil {
				return // read learns why
			}
		}
	}
}

func (l *link) read() {
	m := l.mesh
	for {
		var s pb.Signal
		err := l.control.RecvMsg(&s)
		m.mu.Lock()
		if err != nil {
			m.broken(l)
			m.mu.Unlock()
			l.hangUp()
			return
		}
		m.handle(l, &s)
		m.mu.Unlock()
	}
}

// handle acts on a signal. mu is held.
func (m *Mesh) handle(l *link, s *pb.Signal) {
	switch kind := s.GetKind().(type) {
	case *pb.Signal_Heartbeat:
		m.hear(l, kind.Heartbeat)
	case *pb.Signal_OpenChannel:
		if l.client != nil {
			if s, err := m.streamFor(kind.OpenChannel.GetChannel(), l.peer); err == nil {
				m.connect(s)
			}
		}
	case *pb.Signal_Abort:
		l.peer.informed = true
		m.adopt(kind.Abort)
		m.notify()
	case *pb.Signal_Goodbye:
		m.noteGoodbye(kind.Goodbye)
	case *pb.Signal_Farewell:
		l.farewell = true
		m.notify()
	case *pb.Signal_Probe:
		m.answerProbe(l, kind.Probe.GetLog())
	case *pb.Signal_ProbeReply:
		m.noteRoot(l.peer.rank, kind.ProbeReply)
	}
}

// broken notes that a link's control stream has ended. mu is held.
func (m *Mesh) broken(l *link) {
	l.down = true
	if m.goodbyes[l.peer.rank] == nil && !l.peer.informed && !m.closed {
		m.absent(l.peer, "closed its connection without a goodbye")
	}
	m.endStreams(l.peer)
}

func (l *link) hangUp() {
	l.conn.Abandon()
	l.cancel()
	if l.client != nil {
		_ = l.client.Close()
	}
}
