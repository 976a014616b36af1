package wire

import (
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rankmesh/rankmesh/internal/outage"
	"github.com/rankmesh/rankmesh/internal/view"
)

// A socket is the bottom of a link, below TLS if there is any.
type socket struct {
	net.Conn
	raw syscall.RawConn // nil where the direct system calls are not to be had

	power *outage.Switch

	// For the poller, which only looks: fd may be closed under it.
	fd     uintptr
	closed atomic.Bool
	full   atomic.Bool // a write waits for room

	sent, received atomic.Uint64

	in     receiver
	vector view.Vector

	writeMu sync.Mutex
	batched *[]byte // collects writes during batch
}

func newSocket(c net.Conn, settings Settings) *socket {
	s := &socket{Conn: c, power: settings.Power}
	s.power.OnKill(func() { _ = c.Close() })
	if sc, ok := c.(syscall.Conn); ok && view.HaveSocketCalls {
		if raw, err := sc.SyscallConn(); err == nil && raw.Control(func(fd uintptr) { s.fd = fd }) == nil {
			s.raw = raw
			s.in.init()
			_ = setCongestion(s.fd, settings.Congestion) // a Unix socket has none
		}
	}
	return s
}

func (s *socket) Close() error {
	s.closed.Store(true)
	return s.Conn.Close()
}

func (s *socket) Write(p []byte) (int, error) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	if s.batched != nil {
		*s.batched = append(*s.batched, p...)
		return len(p), nil
	}
	return s.write(p)
}

func (s *socket) write(p []byte) (int, error) {
	n, err := s.Conn.Write(p)
	s.sent.Add(uint64(n))
	return n, err
}

var batches = sync.Pool{New: func() any { return new([]byte) }}

// batch sends all that fill writes in one go. Those writes never block.
func (s *socket) batch(fill func() error) error {
	b := batches.Get().(*[]byte)
	defer batches.Put(b)
	*b = (*b)[:0]
	s.writeMu.Lock()
	s.batched = b
	s.writeMu.Unlock()

	err := fill()

	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	s.batched = nil
	if err == nil {
		_, err = s.write(*b)
	}
	return err
}
