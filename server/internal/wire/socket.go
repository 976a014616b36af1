package wire

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rankmesh/rankmesh/internal/outage"
	"github.com/rankmesh/rankmesh/internal/view"
)

const largeRead = 64 << 10

// A socket is the bottom of a link, below TLS if there is any.
type socket struct {
	net.Conn
	raw syscall.RawConn // nil where the direct system calls are not to be had

	power *outage.Switch

	// For the poller, which only looks: fd may be closed under it.
	fd         uintptr
	closed     atomic.Bool
	full       atomic.Bool            // a write waits for room
	poller     atomic.Pointer[Poller] // set if a call has polled since the last read
	standingBy atomic.Bool            // the reader is about to read, and would poll if asked

	sent, received atomic.Uint64

	// The state of the Read in progress, kept here so that none allocates.
	readInto []byte
	readN    int
	readErr  error
	readPoll *Poller
	readOnce func(fd uintptr) bool

	vector view.Vector

	writeMu sync.Mutex
	batched *[]byte // collects writes during batch
}

func newSocket(c net.Conn, settings Settings) *socket {
	s := &socket{Conn: c, power: settings.Power}
	s.power.OnKill(func() { _ = c.Close() })
	if sc, ok := c.(syscall.Conn); ok && view.HaveSocketCalls {
		if raw, err := sc.SyscallConn(); err == nil && raw.Control(func(fd uintptr) { s.fd = fd }) == nil {
			s.raw, s.readOnce = raw, s.tryRead
			_ = setCongestion(s.fd, settings.Congestion) // a Unix socket has none
		}
	}
	return s
}

func (s *socket) Read(p []byte) (n int, err error) {
	if s.raw == nil || len(p) == 0 {
		n, err = s.Conn.Read(p)
	} else {
		n, err = s.readRaw(p)
	}
	if !s.power.Wait() {
		return 0, net.ErrClosed
	}
	s.received.Add(uint64(n))
	return n, err
}

func (s *socket) readRaw(p []byte) (int, error) {
	// Let what was just read be used first: it is in cache, and may lead to the
	// send that the peer is waiting for.
	if poller := s.poller.Swap(nil); poller != nil {
		s.standingBy.Store(true)
		runtime.Gosched()
		if !s.standingBy.Swap(false) {
			s.readPoll = poller
		}
	} else if s.readN > largeRead {
		runtime.Gosched()
	}
	s.readInto = p
	err := s.raw.Read(s.readOnce)
	s.readInto, s.readPoll = nil, nil
	s.closed.Store(err != nil || s.readN == 0)
	switch {
	case err != nil:
		return 0, err
	case s.readErr != nil:
		return 0, os.NewSyscallError("read", s.readErr)
	case s.readN == 0:
		return 0, io.EOF
	}
	return s.readN, nil
}

func (s *socket) tryRead(fd uintptr) bool {
	for {
		s.readN, s.readErr = view.Read(fd, s.readInto)
		switch {
		case s.readErr == nil:
			return true
		case errors.Is(s.readErr, syscall.EINTR):
		case !errors.Is(s.readErr, syscall.EAGAIN):
			return true
		case s.readPoll == nil:
			return false
		default:
			s.readPoll.spin(nil)
			s.readPoll = nil
		}
	}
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
