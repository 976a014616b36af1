package wire

import (
	"encoding/binary"
	"net"
	"slices"
	"sync"
)

const (
	clientPreface = 24 // bytes that precede a client's first frame
	frameHeader   = 9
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
// one that the stream's next will follow at once. Any other frame sends them
// all.
type Conn struct {
	net.Conn // the socket, or TLS over it
	socket   *socket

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

	writeHeld func(fd uintptr) bool // c.writeSome, bound once
}

// frameState follows the framing of the bytes that gRPC writes.
type frameState struct {
	header [frameHeader]byte
	have   int // bytes of the header seen
	left   int // bytes of the payload to come
	data   bool
	stream uint32
}

func newConn(secured net.Conn, s *socket) *Conn {
	c := &Conn{Conn: secured, socket: s, ownAt: -1}
	if secured == net.Conn(s) && s.raw != nil {
		c.writeHeld = c.writeSome
	}
	return c
}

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
		n := copy(f.header[f.have:], p)
		c.holdCopy(p[:n])
		if f.have += n; f.have == frameHeader {
			f.have = 0
			f.left = int(binary.BigEndian.Uint32(f.header[:]) >> 8)
			f.data = f.header[3] == 0
			f.stream = binary.BigEndian.Uint32(f.header[5:])
		}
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
