package wire

import (
	"net"
	"slices"
	"sync"

	"github.com/rankmesh/rankmesh/server/internal/chunk"
)

const (
	// Pieces under copyBelow are cheaper to copy than to pass to the kernel
	// one by one.
	copyBelow = 512

	// SmallChunks is how many bytes of a stream may be with gRPC such that it
	// still takes another chunk without blocking. Its own limit is 64 KiB.
	SmallChunks = 48 << 10
)

// A Conn gathers a message's HTTP/2 frames and sends them with one system
// call, straight from the caller's memory.
//
// With its write buffer off, gRPC passes Write each frame's header and then
// slices of the message itself. Write knows a loan by the address of its head.
// From there on it counts that stream's bytes, and takes them from the loan
// instead of from its argument. Everything else is copied. So lent memory is
// only ever read under mu, and [Conn.Recall] can end all reading of it at once,
// whatever gRPC still holds and even while the socket is full.
//
// Frames are held only while the last one ends within a loan, or ends a small
// one that the stream's next will follow at once. Any other frame, but for a
// window update, sends them all.
//
// Reading is the work of its [intake].
type Conn struct {
	net.Conn // the socket, or TLS over it
	socket   *socket
	intake   intake

	expectMu sync.Mutex
	expected []*Loan // given to gRPC and not yet met

	mu     sync.Mutex
	frame  frameState
	open   []*Loan  // met and not used up; one per stream at most
	usedUp []*Loan  // wholly in held
	spent  []*Loan  // returned, but gRPC looks at them until its next Write
	held   [][]byte // to be sent, from first on
	first  int
	own    []byte // backs the copied parts of held
	ownAt  int    // where in own the last of held begins, or -1
	err    error

	// Only gRPC's writer touches these.
	linked     bool   // a stream of chunks has been greeted
	updates    []byte // WINDOW_UPDATE frames that have been put off
	updateHeld bool   // one of them is now in held

	writeHeld func(fd uintptr) bool // c.writeSome, bound once
}

func newConn(secured net.Conn, s *socket) *Conn {
	c := &Conn{Conn: secured, socket: s, ownAt: -1}
	c.intake.source, c.intake.socket = secured, s
	if secured == net.Conn(s) && s.raw != nil {
		c.writeHeld, c.intake.scatter.try = c.writeSome, c.intake.readScattered
	}
	return c
}

func (c *Conn) Read(p []byte) (int, error) { return c.intake.Read(p) }

// Greeting returns the first chunk to pass to a stream's SendMsg. As it goes out,
// the connection learns which stream the inlet belongs to. So the peer must be
// between messages then: it waits for this greeting after sending its own.
func (c *Conn) Greeting(h *chunk.Header, in *Inlet) *Loan {
	l := NewLoan(h, nil, new(Receipts)) // never released, since gRPC may keep it
	l.inlet = in
	c.Expect(l)
	return l
}

// Forget drops an inlet whose stream has ended.
func (c *Conn) Forget(in *Inlet) { c.intake.unbind(in) }

// Expect announces a loan that is about to be sent on one of c's streams.
func (c *Conn) Expect(l *Loan) {
	c.expectMu.Lock()
	c.expected = append(c.expected, l)
	c.expectMu.Unlock()
}

// Recall replaces all lent memory with copies. The chunks still go out whole,
// so that the connection stays fit to carry the news of a failure.
func (c *Conn) Recall() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.expectMu.Lock()
	defer c.expectMu.Unlock()
	for _, l := range slices.Concat(c.expected, c.open) {
		cloneAll(l.unread[l.next:])
	}
	cloneAll(c.held[c.first:])
	c.ownAt = -1
}

// Settle returns once the receipts of all that the peer can have seen are in.
func (c *Conn) Settle() {
	c.mu.Lock()
	defer c.mu.Unlock()
}

// Traffic returns the bytes that have passed through the socket.
func (c *Conn) Traffic() (sent, received uint64) {
	return c.socket.sent.Load(), c.socket.received.Load()
}

func (c *Conn) Write(p []byte) (int, error) {
	c.mu.Lock()
	for _, l := range c.spent {
		l.Release()
	}
	c.spent = reset(c.spent)
	if c.err != nil {
		defer c.mu.Unlock()
		return 0, c.err
	}
	if c.linked && c.frame.isWindowUpdate(p) {
		c.mu.Unlock()
		return len(p), c.reopenWindow(p)
	}
	if len(c.updates) > 0 && len(c.held) == 0 && beginsData(p) {
		c.holdCopy(c.updates)
		c.updates, c.updateHeld = c.updates[:0], true
	}
	for rest := p; len(rest) > 0; {
		rest = rest[c.gather(rest):]
	}
	f := &c.frame
	more := f.have > 0 || f.left > 0 || f.data && c.continues(f.stream)
	c.mu.Unlock()
	if more {
		return len(p), nil
	}
	if err := c.flush(); err != nil {
		return 0, err
	}
	return len(p), nil
}

// continues reports whether what is held can wait for more of a stream. It
// must never wait for another stream than its own, whose window may stay shut.
func (c *Conn) continues(stream uint32) bool {
	size := 0
	for _, l := range c.usedUp {
		if size += l.size; l.stream != stream || size > SmallChunks {
			return false
		}
	}
	if c.openOn(stream) != nil {
		return true
	}
	if len(c.usedUp) == 0 {
		return false
	}
	c.expectMu.Lock()
	defer c.expectMu.Unlock()
	return slices.ContainsFunc(c.expected, func(l *Loan) bool { return l.receipts == c.usedUp[0].receipts })
}

// gather adds some of p to what is held, and returns how much.
func (c *Conn) gather(p []byte) int {
	f := &c.frame
	if f.left == 0 {
		n := f.takeHeader(p)
		c.holdCopy(p[:n])
		return n
	}

	p = p[:min(len(p), f.left)]
	l := c.loanFor(p)
	if l != nil {
		p = l.take(len(p))
		if l.usedUp() {
			c.open = without(c.open, l)
			c.usedUp = append(c.usedUp, l)
		}
	}
	if l != nil && len(p) >= copyBelow {
		c.held, c.ownAt = append(c.held, p), -1
	} else {
		c.holdCopy(p)
	}
	f.left -= len(p)
	return len(p)
}

// loanFor returns the loan that p, part of the current frame, belongs to.
func (c *Conn) loanFor(p []byte) *Loan {
	if !c.frame.data {
		return nil
	}
	if l := c.openOn(c.frame.stream); l != nil {
		return l
	}
	c.expectMu.Lock()
	defer c.expectMu.Unlock()
	for _, l := range c.expected {
		if &l.head[0] == &p[0] {
			c.expected = without(c.expected, l)
			l.stream = c.frame.stream
			c.open = append(c.open, l)
			if l.inlet != nil {
				c.linked = true
				c.intake.bind(l.stream, l.inlet)
			}
			return l
		}
	}
	return nil
}

func (c *Conn) openOn(stream uint32) *Loan {
	for _, l := range c.open {
		if l.stream == stream {
			return l
		}
	}
	return nil
}

func (c *Conn) holdCopy(p []byte) {
	if c.ownAt < 0 {
		c.ownAt = len(c.own)
		c.held = append(c.held, nil)
	}
	c.own = append(c.own, p...)
	c.held[len(c.held)-1] = c.own[c.ownAt:]
}

func without(list []*Loan, l *Loan) []*Loan {
	i := slices.Index(list, l)
	return slices.Delete(list, i, i+1)
}

// reset empties a list without keeping what it referred to alive.
func reset[T any](list []T) []T {
	clear(list)
	return list[:0]
}

// Abandon closes the socket at once, without TLS's parting message, which could
// block on a frozen peer.
func (c *Conn) Abandon() { _ = c.socket.Close() }
