// Package link joins the ranks of one epoch.
//
// A link is one gRPC connection, dialled by whichever of two ranks first needs
// the other. It carries a control stream and one data stream per [Channel].
// The control stream alone speaks for the peer: it brings heartbeats, the
// peer's goodbye and the cause of any failure, and if it breaks without a
// goodbye the peer is lost. The first failure ends the epoch. Each rank passes
// it to all its links, and ring neighbours always have a link, so it reaches
// everyone.
package link

import (
	"context"
	"fmt"
	"log/slog"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/credentials"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/internal/fault/outage"
	"github.com/rankmesh/rankmesh/internal/membership"
	"github.com/rankmesh/rankmesh/server/internal/calllog"
	"github.com/rankmesh/rankmesh/server/internal/wire"
)

// Config describes one rank's place in one epoch.
type Config struct {
	Run     string
	Epoch   int64
	Secret  []byte
	Members []membership.Member
	Rank    int

	// Timeout is how long a peer may be silent.
	Timeout time.Duration
	// Credentials come from [wire.Credentials].
	Credentials credentials.TransportCredentials
	Power       *outage.Switch
	Logger      *slog.Logger
	// OnFailure is called once if the epoch fails.
	OnFailure func(*fault.Error)
}

// A Mesh is one rank's links in one epoch.
type Mesh struct {
	cfg   Config
	start time.Time

	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	workers sync.WaitGroup
	poller  wire.Poller

	failure atomic.Pointer[fault.Error]
	failed  chan struct{}
	// owing is set while a peer that said goodbye awaits our farewell.
	owing atomic.Bool

	// mu is never held across I/O, and comes before a stream's lock.
	mu       sync.Mutex
	changed  chan struct{} // closed and replaced whenever what mu guards changes
	peers    map[int]*peer
	channels map[uint64]*Channel
	retired  calllog.Closed // channels closed here
	goodbyes map[int]*pb.Goodbye
	goodbye  *pb.Goodbye // our own
	abort    *pb.Abort   // the failure, as peers hear of it
	closed   bool
}

// New starts the links of an epoch.
func New(cfg Config) *Mesh {
	m := &Mesh{
		cfg: cfg, start: time.Now(), failed: make(chan struct{}), changed: make(chan struct{}),
		peers: map[int]*peer{}, channels: map[uint64]*Channel{},
		goodbyes: map[int]*pb.Goodbye{},
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	if len(cfg.Members) > 1 {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.need(m.neighbour(+1))
		m.spawn(m.monitor)
	}
	return m
}

func (m *Mesh) neighbour(step int) int {
	n := len(m.cfg.Members)
	return (m.cfg.Rank + step + n) % n
}

// spawn starts a goroutine that Close waits for. mu is held.
func (m *Mesh) spawn(f func()) {
	if !m.closed {
		m.workers.Go(f)
	}
}

// notify wakes those in until. mu is held.
func (m *Mesh) notify() {
	close(m.changed)
	m.changed = make(chan struct{})
}

// until waits for a condition on what mu guards, and reports whether it came
// about in time.
func (m *Mesh) until(limit time.Duration, holds func() bool) bool {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for {
		m.mu.Lock()
		ok, changed := holds(), m.changed
		m.mu.Unlock()
		if ok {
			return true
		}
		select {
		case <-changed:
		case <-timer.C:
			return false
		case <-m.ctx.Done():
			return false
		}
	}
}

// Who names a rank of the world for a person.
func (m *Mesh) Who(rank int) string {
	name := m.cfg.Members[rank].Name
	if quoted := strconv.Quote(name); quoted[1:len(quoted)-1] != name {
		name = quoted
	}
	return fmt.Sprintf("rank %d (%s)", rank, name)
}

func (m *Mesh) isRank(rank int32) bool { return rank >= 0 && int(rank) < len(m.cfg.Members) }

// Close drops the links once a failure has had a moment to reach the peers,
// who would otherwise blame this rank.
func (m *Mesh) Close() {
	m.until(min(time.Second, m.cfg.Timeout), func() bool {
		return m.abort == nil || len(m.cfg.Members) == 1 || m.knows(m.need(m.neighbour(+1))) && m.knows(m.need(m.neighbour(-1))) &&
			m.everyLink(func(l *link) bool { return m.knows(l.peer) })
	})
	m.Drop()
}

// knows reports whether a peer needs no more news of the failure. mu is held.
func (m *Mesh) knows(p *peer) bool {
	lost := m.abort.GetCause() == pb.Abort_CAUSE_PEER_LOST && int(m.abort.GetRank()) == p.rank
	return p.informed || p.suspect || lost || p.link != nil && p.link.down
}

// Drop closes the links at once, and waits for their goroutines.
func (m *Mesh) Drop() {
	m.mu.Lock()
	m.setFailure(fault.New(fault.ErrClosed, "epoch %d is over for this rank", m.cfg.Epoch))
	m.closed = true
	for _, c := range m.channels {
		for _, s := range c.streams {
			s.ignore()
		}
	}
	var links []*link
	for _, p := range m.peers {
		if p.link != nil {
			links = append(links, p.link)
		}
	}
	m.mu.Unlock()

	m.cancel()
	for _, l := range links {
		l.hangUp()
	}
	m.workers.Wait()
}

// everyLink reports whether a condition holds for all live links. mu is held.
func (m *Mesh) everyLink(holds func(*link) bool) bool {
	for _, p := range m.peers {
		if p.up() && !holds(p.link) {
			return false
		}
	}
	return true
}

// flood sends a signal on all live links. mu is held.
func (m *Mesh) flood(s *pb.Signal) {
	for _, p := range m.peers {
		if p.up() {
			p.link.post(s)
		}
	}
}
