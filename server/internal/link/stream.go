package link

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/rankmesh/rankmesh/server/internal/chunk"
	"github.com/rankmesh/rankmesh/server/internal/wire"
)

// The inbox is small, since gRPC's window holds more behind it.
const (
	inboxBytes  = chunk.MaxPayload
	inboxChunks = 256
)

// A Stream is one channel's [chunk.Port] to one peer. It exists from when
// either side needs it, and queues what is sent until gRPC's stream is open.
type Stream struct {
	channel *Channel
	peer    *peer
	reading bool // a gRPC stream has been opened for it; guarded by the mesh's mu

	receipts wire.Receipts
	issued   uint64 // tickets; only the user touches it
	burst    int    // bytes sent since all had left; likewise
	conn     atomic.Pointer[wire.Conn]
	ended    atomic.Bool  // nothing more will come, or be read
	waited   atomic.Int64 // nanoseconds

	outMu   sync.Mutex
	rpc     messages
	queue   []*wire.Loan
	sending bool // some goroutine is in SendMsg
	closing bool
	finish  func() // ends our side of the gRPC stream

	inlet wire.Inlet
	// Counts of payload bytes; only the user touches them.
	popped, expected uint64
	reserved         bool // the inlet may hold memory of the user's

	inMu      sync.Mutex
	room      sync.Cond
	inbox     []*wire.Incoming
	head      int
	held      int  // bytes in the inbox
	unbounded bool // the peer is leaving, and its window is about to vanish
	discard   bool
}

func newStream(c *Channel, p *peer) *Stream {
	s := &Stream{channel: c, peer: p}
	s.receipts.Wake, s.receipts.Muted, s.room.L = c.wake, &c.muted, &s.inMu
	return s
}

// Peer returns the peer's rank in the world.
func (s *Stream) Peer() int { return s.peer.rank }

// attach gives s its gRPC stream.
func (s *Stream) attach(conn *wire.Conn, rpc messages, finish func()) {
	s.outMu.Lock()
	s.conn.Store(conn)
	s.rpc, s.finish, s.sending = rpc, finish, true
	s.outMu.Unlock()
	go s.pump()
}

// Send implements chunk.Port.
func (s *Stream) Send(h *chunk.Header, pieces [][]byte) uint64 {
	loan := wire.NewLoan(h, pieces, &s.receipts)
	if s.Sent(s.issued) {
		s.burst = 0
	}
	roomy := s.burst <= wire.SmallChunks
	s.issued++
	s.channel.unsent = true
	s.burst += loan.Size()
	if conn := s.conn.Load(); conn != nil && s.burst > wire.SmallChunks {
		s.channel.mesh.poller.Watch(conn) // it may have to wait for room or for its window
	}

	s.outMu.Lock()
	if s.rpc == nil || s.sending || !roomy {
		s.queue = append(s.queue, loan)
		if s.rpc != nil && !s.sending {
			s.sending = true
			go s.pump()
		}
		s.outMu.Unlock()
		return s.issued
	}
	// gRPC holds little of this stream's, so SendMsg cannot block.
	defer s.outMu.Unlock()
	if !s.closing {
		s.conn.Load().Expect(loan)
		s.transmit(loan)
	}
	return s.issued
}

func (s *Stream) transmit(loan *wire.Loan) {
	_ = s.rpc.SendMsg(loan) // the reader learns why a stream has ended
	loan.Release()
}

// pump sends the queue, blocking while gRPC's own is full.
func (s *Stream) pump() {
	s.outMu.Lock()
	defer s.outMu.Unlock()
	for next := 0; next < len(s.queue); next++ {
		loan := s.queue[next]
		s.queue[next] = nil
		s.conn.Load().Expect(loan)
		s.outMu.Unlock()
		s.transmit(loan)
		s.outMu.Lock()
	}
	s.queue, s.sending = s.queue[:0], false
	s.finishIfDue()
}

// finishIfDue ends our side once it is closing and quiet. outMu is held.
func (s *Stream) finishIfDue() {
	if s.closing && !s.sending && s.finish != nil {
		s.finish()
		s.finish = nil
	}
}

// recall ends all use of the memory that was passed to Send and Expect.
func (s *Stream) recall() {
	s.inlet.Recall()
	s.outMu.Lock()
	clear(s.queue)
	s.queue = s.queue[:0]
	s.outMu.Unlock()
	if conn := s.conn.Load(); conn != nil && !s.Sent(s.issued) {
		conn.Recall()
	}
}

// Sent implements chunk.Port.
func (s *Stream) Sent(ticket uint64) bool { return s.receipts.Count.Load() >= ticket }

// AwaitSent implements chunk.Port.
func (s *Stream) AwaitSent(ctx context.Context, ticket uint64) error {
	c := s.channel
	if !s.Sent(ticket) {
		c.yield()
	}
	if s.Sent(ticket) {
		return nil
	}
	defer c.muted.Store(c.muted.Swap(false))
	for !s.Sent(ticket) {
		if err := s.SendErr(ticket); err != nil {
			return err
		}
		if err := c.await(ctx, s, false); err != nil && !s.Sent(ticket) {
			return err
		}
	}
	return nil
}

// SendErr fails the epoch if the peer has gone without taking that chunk.
func (s *Stream) SendErr(ticket uint64) error {
	if !s.ended.Load() {
		return nil
	}
	if conn := s.conn.Load(); conn != nil {
		conn.Settle() // the peer may have been quicker than the receipt
	}
	if s.Sent(ticket) {
		return nil
	}
	return s.channel.deserted(s.peer)
}

// read fills the inbox until the stream ends.
func (s *Stream) read(rpc messages) error {
	for {
		in := wire.NewIncoming(&s.inlet)
		if err := rpc.RecvMsg(in); err != nil {
			return err
		}
		s.inMu.Lock()
		if s.discard {
			in.Free()
		} else {
			if s.head > 0 && len(s.inbox) == cap(s.inbox) {
				s.inbox, s.head = append(s.inbox[:0], s.inbox[s.head:]...), 0
			}
			s.inbox, s.held = append(s.inbox, in), s.held+in.Len
			s.channel.Wake()
		}
		for s.full() && !s.unbounded && !s.discard {
			s.room.Wait()
		}
		s.inMu.Unlock()
	}
}

func (s *Stream) full() bool { return s.held >= inboxBytes || len(s.inbox)-s.head >= inboxChunks }

// Expect implements chunk.Port.
func (s *Stream) Expect(n int, into []byte) {
	s.expected = max(s.expected, s.popped)
	if into != nil {
		s.inlet.Reserve(s.expected, into)
		s.reserved = true
	}
	s.expected += uint64(n)
}

// Peek implements chunk.Port.
func (s *Stream) Peek() *chunk.Chunk {
	s.inMu.Lock()
	defer s.inMu.Unlock()
	if s.head == len(s.inbox) {
		return nil
	}
	return &s.inbox[s.head].Chunk
}

// Pop implements chunk.Port.
func (s *Stream) Pop() {
	s.inMu.Lock()
	in := s.inbox[s.head]
	s.inbox[s.head], s.held = nil, s.held-in.Len
	if s.head++; s.head == len(s.inbox) {
		s.inbox, s.head = s.inbox[:0], 0
	}
	s.room.Signal()
	s.inMu.Unlock()
	if s.popped += uint64(in.Len); s.reserved {
		s.inlet.Release(s.popped)
		s.reserved = s.popped < s.expected
	}
	in.Free()
	s.channel.progress.Add(1)
}

// AwaitChunk implements chunk.Port.
func (s *Stream) AwaitChunk(ctx context.Context) error {
	if s.fetch() {
		return nil
	}
	if err := s.RecvErr(); err != nil {
		return err
	}
	return s.channel.await(ctx, s, true)
}

// Glance implements chunk.Port.
func (s *Stream) Glance() bool {
	if s.fetch() {
		return true
	}
	c := s.channel
	if conn := s.conn.Load(); conn != nil {
		c.mesh.poller.Glance(conn, c.wake)
	}
	return c.woken()
}

// fetch reports whether there is news, after one try at the socket.
func (s *Stream) fetch() bool {
	c := s.channel
	c.yield()
	conn := s.conn.Load()
	return c.woken() || conn != nil && conn.Fetch() && c.woken()
}

// Exhausted reports whether no chunk is left and none will come.
func (s *Stream) Exhausted() bool { return s.ended.Load() && s.Peek() == nil }

// RecvErr fails the epoch if the stream is exhausted.
func (s *Stream) RecvErr() error {
	if s.Exhausted() {
		return s.channel.deserted(s.peer)
	}
	return nil
}

func (s *Stream) end() {
	s.ended.Store(true)
	s.channel.Wake()
}

// drain lets the reader take in all that the peer has sent.
func (s *Stream) drain() {
	s.inMu.Lock()
	defer s.inMu.Unlock()
	s.unbounded = true
	s.room.Signal()
}

// ignore drops whatever comes from now on.
func (s *Stream) ignore() {
	s.inMu.Lock()
	defer s.inMu.Unlock()
	s.discard = true
	s.room.Signal()
}

func (s *Stream) discarding() bool {
	s.inMu.Lock()
	defer s.inMu.Unlock()
	return s.discard
}

// close tells the peer that no more will come, after all that has been sent.
func (s *Stream) close() {
	s.ignore()
	s.outMu.Lock()
	defer s.outMu.Unlock()
	s.closing = true
	s.finishIfDue()
}
