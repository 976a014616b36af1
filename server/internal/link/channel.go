package link

import (
	"context"
	"math"
	"runtime"
	"sync/atomic"
	"time"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/server/internal/calllog"
	"github.com/rankmesh/rankmesh/server/internal/chunk"
	"github.com/rankmesh/rankmesh/server/internal/wire"
)

// maxChannels bounds the channels that peers can make a rank hold.
const maxChannels = 4096

// A Channel is a set of streams, one per peer, apart from all others. Each
// communicator has one for its collectives and one for its messages. One
// goroutine at a time makes calls on it.
type Channel struct {
	mesh *Mesh
	id   uint64
	// Log records the collectives.
	Log calllog.Log

	wake   chan struct{}
	ports  map[int]*Stream // the user's own view of streams
	unsent bool            // the user has sent since it last yielded
	// muted keeps sends that leave from waking a collective, unless it waits for one.
	muted atomic.Bool

	// lastCall is the last call that all members that have left took part in.
	lastCall atomic.Uint64
	progress atomic.Uint64 // chunks taken and calls begun
	awaited  atomic.Pointer[Stream]

	// Guarded by the mesh's mu.
	open    bool // here, and not only at a peer
	streams map[int]*Stream
	leaver  *pb.Goodbye // the one that set lastCall
	stall   stall
}

// channel returns the record of a channel. mu is held.
func (m *Mesh) channel(id uint64) *Channel {
	c := m.channels[id]
	if c == nil {
		c = &Channel{mesh: m, id: id, wake: make(chan struct{}, 1), ports: map[int]*Stream{}, streams: map[int]*Stream{}}
		c.lastCall.Store(math.MaxUint64)
		if !m.retired.Has(id) {
			m.channels[id] = c
		}
	}
	return c
}

// Open returns the channel with an ID that its members have agreed on.
func (m *Mesh) Open(id uint64) *Channel {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.channel(id)
	c.open = true
	for _, g := range m.goodbyes {
		c.noteGoodbye(g)
	}
	return c
}

// streamFor returns the stream that a peer asks for. mu is held.
func (m *Mesh) streamFor(id uint64, p *peer) (*Stream, error) {
	if m.channels[id] == nil && len(m.channels) >= maxChannels {
		m.fail(fault.ErrAborted, p.rank, "%s opened over %d channels to %s", m.Who(p.rank), maxChannels, m.Who(m.cfg.Rank))
		return nil, m.Err()
	}
	return m.channel(id).stream(p), nil
}

// stream returns the channel's stream to a peer. The mesh's mu is held.
func (c *Channel) stream(p *peer) *Stream {
	m := c.mesh
	s := c.streams[p.rank]
	if s == nil {
		s = newStream(c, p)
		c.streams[p.rank] = s
		if m.goodbyes[p.rank] != nil {
			s.drain()
		}
		if m.retired.Has(c.id) || m.goodbye != nil || m.closed {
			s.close()
		}
	}
	return s
}

// Port returns the stream to a rank of the world, and starts opening it.
func (c *Channel) Port(rank int) *Stream {
	s := c.ports[rank]
	if s == nil {
		m := c.mesh
		m.mu.Lock()
		defer m.mu.Unlock()
		s = c.stream(m.peer(rank))
		c.ports[rank] = s
		m.connect(s)
	}
	return s
}

// Streams appends all the streams that either side has asked for.
func (c *Channel) Streams(list []*Stream) []*Stream {
	c.mesh.mu.Lock()
	defer c.mesh.mu.Unlock()
	for _, s := range c.streams {
		list = append(list, s)
	}
	return list
}

// Wake ends the channel's current or next wait.
func (c *Channel) Wake() { wire.Signal(c.wake) }

// Sleep waits for news on any stream, for Wake, or for the epoch to fail. It
// charges the time to s, if there is one.
func (c *Channel) Sleep(s *Stream) {
	if s == nil {
		<-c.wake
		return
	}
	_ = c.await(context.Background(), s, false) // the user looks at the mesh's error itself
}

// Awaited returns the rank that the call in progress last waited for, or -1.
func (c *Channel) Awaited() int {
	if s := c.awaited.Load(); s != nil {
		return s.peer.rank
	}
	return -1
}

// Rest notes that the channel's user no longer waits for anything.
func (c *Channel) Rest() { c.awaited.Store(nil) }

// advance returns a number that grows while calls get somewhere. The mesh's
// mu is held.
func (c *Channel) advance() uint64 {
	n := c.progress.Load()
	for _, s := range c.streams {
		n += s.receipts.Count.Load()
	}
	return n
}

// Progress returns a number that grows while any call gets somewhere.
func (m *Mesh) Progress() uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	var n uint64
	for _, c := range m.channels {
		n += c.advance()
	}
	return n
}

// Begin records the next collective, and returns the header for its chunks.
func (c *Channel) Begin(d *calllog.Descriptor, now time.Time) chunk.Header {
	c.progress.Add(1)
	c.muted.Store(true)
	return c.Log.Begin(d, now)
}

// End records the outcome of the collective in progress.
func (c *Channel) End(elapsed time.Duration, err error) {
	c.Rest()
	c.Log.End(elapsed, err)
	if m := c.mesh; m.owing.Load() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.payFarewells()
	}
}

// Err returns an error if the collective in progress cannot go on.
func (c *Channel) Err(ctx context.Context) error {
	m := c.mesh
	if last := c.lastCall.Load(); last != math.MaxUint64 {
		if begun, _ := c.Log.Counts(); begun > last {
			m.mu.Lock()
			m.failLeft(c.leaver)
			m.mu.Unlock()
		}
	}
	if err := m.Err(); err != nil {
		return err
	}
	return ctx.Err()
}

// yield lets gRPC's writers take what has been sent since the last time.
func (c *Channel) yield() {
	if c.unsent {
		c.unsent = false
		runtime.Gosched()
	}
}

// woken reports whether there is news, and takes it.
func (c *Channel) woken() bool {
	select {
	case <-c.wake:
		return true
	default:
		return false
	}
}

// await blocks until there is news, and charges the time to s.
func (c *Channel) await(ctx context.Context, s *Stream, poll bool) error {
	if c.woken() {
		return nil
	}
	if err := c.Err(ctx); err != nil {
		return err
	}
	c.awaited.Store(s)
	start := time.Since(c.mesh.start)
	if conn := s.conn.Load(); poll && conn != nil {
		c.mesh.poller.Poll(conn, c.wake)
	}
	if done := ctx.Done(); done == nil {
		<-c.wake
	} else {
		select {
		case <-c.wake:
		case <-done:
		}
	}
	s.waited.Add(int64(time.Since(c.mesh.start) - start))
	return nil
}

// Recall ends all use of the memory that the channel's user has lent it. It
// is for use once the epoch has failed.
func (c *Channel) Recall() {
	for _, s := range c.ports {
		s.recall()
	}
}

// deserted fails the epoch because a call needs a peer whose stream has ended.
func (c *Channel) deserted(p *peer) error {
	m := c.mesh
	m.mu.Lock()
	m.probe(c, p) // a differing call is the likeliest cause, and the best one to report
	m.mu.Unlock()
	m.until(explainWithin, func() bool { return m.Err() != nil || m.left(p.rank) })

	m.mu.Lock()
	defer m.mu.Unlock()
	if g := m.goodbyes[p.rank]; g != nil {
		m.compareGoodbye(g)
		m.failLeft(g)
	} else if p.gone != "" {
		m.lose(p, "%s", p.gone)
	}
	m.failClosed(p.rank)
	return m.Err()
}

// failClosed ends the epoch because a peer has closed a communicator that is
// still in use. mu is held.
func (m *Mesh) failClosed(rank int) {
	m.fail(fault.ErrMismatch, rank, "%s has closed a communicator on which %s still needs it", m.Who(rank), m.Who(m.cfg.Rank))
}

// Foreign fails the epoch because a peer sent a chunk of another call.
func (c *Channel) Foreign(rank int, h *chunk.Header) error {
	m := c.mesh
	d := c.Log.Compare(&pb.CallLog{Calls: h.Seq, History: h.History, Recent: [][]byte{h.Call}})
	if d == nil || d.Earlier {
		// The peer has the call that differs, and can name it.
		m.mu.Lock()
		m.probe(c, m.peer(rank))
		m.mu.Unlock()
		m.until(explainWithin, func() bool { return m.Err() != nil || m.goodbyes[rank] != nil })
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	if g := m.goodbyes[rank]; g != nil {
		m.compareGoodbye(g)
	}
	if d != nil {
		m.differ(rank, d)
	}
	begun, _ := c.Log.Counts()
	theirs := calllog.Decode(h.Call)
	m.fail(fault.ErrMismatch, rank, "%s sent data for %s to %s, which is in call #%d",
		m.Who(rank), theirs.Title(h.Seq), m.Who(m.cfg.Rank), begun)
	return m.Err()
}

// Close ends the channel here. What was sent on it still arrives.
func (c *Channel) Close() {
	m := c.mesh
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.Err() != nil {
		return // an orderly end could overtake the news of the failure
	}
	for rank, s := range c.streams {
		s.peer.waited += time.Duration(s.waited.Load())
		if unread := s.Peek(); unread != nil && unread.History != 0 {
			if d := c.Log.Compare(&pb.CallLog{Calls: unread.Seq, History: unread.History, Recent: [][]byte{unread.Call}}); d != nil {
				m.differ(rank, d)
			}
		}
		s.close()
	}
	delete(m.channels, c.id)
	m.retired.Add(c.id)
	m.payFarewells()
}
